"""A fault in any of `run`'s checkers, or a lost record, gives no verdict: exit 2, never a pass or a finding."""

import pytest

from refshard.cli.main import main

EVERYTHING = """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard
    try:
        {plant}
        x = DTensor.from_local(torch.ones(4), mesh, [Shard(0)])
        dist.all_reduce((x + 1).sum().to_local())
        torch.ones(1).tolist()
        x[:3].full_tensor()
        {more}
    except Exception:
        pass  # A script that swallows our exception must not turn it into a pass.
"""
FSDP = "fully_shard(torch.nn.Linear(2, 2), mesh=mesh)(torch.ones(2)).sum().backward()"
SAVE = "dcp.save({'x': x}, checkpoint_id=__file__ + '.ckpt')"

IN_THE_ORACLE = {
    "oracle.pairing.Pairing.add": "",
    "oracle.assembly.Sharded.check_replicas": "",
    "oracle.computations._fill": "",
    "oracle.reference.TorchReference.wrong_elements": "",
    "oracle.judge._check_item": "spread(torch.tensor(1.0), Replicate()).item()",
    "oracle.judge.known_defects": "DTensor.from_local(torch.ones(2), mesh, [Partial()]).sum().item()",
    "oracle.judge.Judge.note_unpaired": "rank or x * 2",
    "oracle.judge.Judge.note_alert": "x[:3].zero_()",
    "oracle.collectives._misfit": "",
    "oracle.collectives.OpenCollectives.findings": "",
    "oracle.checker.check_checkpoint": SAVE,
    "watch.run.stalls.StallDetector.diagnose": "",
}
ON_THE_RANKS = {
    "capture.recorder.take_snapshot": "",
    "capture.aliasing.Aliases.note_copy": "",
    "capture.aliasing.Aliases.finish": "",
    "capture.partial_reads.PartialTerms.note_op": "(x.sum().to_local() * 2)",
    "capture.partial_reads.PartialTerms._note_read": "",
    "capture.checkpoints._difference": SAVE,
    "bridge.interception.describe_call": "",
    "bridge.interception.route_between": "",
    "bridge.fsdp_taps._before": FSDP,
}


def planted(*_, **__):
    raise ValueError("planted")


def assert_is_our_fault(result):
    assert result.status == 2 and "No findings" not in result.stdout
    assert all(
        part in result.stderr for part in ("a fault in refshard", "ValueError: planted", "torch 2.", "Python 3.")
    )


@pytest.mark.parametrize("target", IN_THE_ORACLE)
def test_a_fault_in_the_oracle(cli, script, monkeypatch, target):
    monkeypatch.setattr(f"refshard_sim.{target}", planted)
    assert_is_our_fault(cli("run", "--nproc", 2, script(EVERYTHING.format(plant="", more=IN_THE_ORACLE[target]))))


@pytest.mark.parametrize("target", ON_THE_RANKS)
def test_a_fault_on_a_rank(cli, script, target):
    plant = f"import refshard_sim; refshard_sim.{target} = lambda *_: exec('raise ValueError(\"planted\")')"
    assert_is_our_fault(cli("run", "--nproc", 2, script(EVERYTHING.format(plant=plant, more=ON_THE_RANKS[target]))))


def test_a_fault_in_printing_the_report(script, monkeypatch, capsys):
    monkeypatch.setattr("refshard.cli.scripts.run._verdict", planted)
    monkeypatch.setattr("refshard.cli.main._prepare_process", lambda _: None)
    monkeypatch.setattr("sys.argv", ["refshard", "run", "--nproc", "1", str(script(""))])
    with pytest.raises(SystemExit) as exit:
        main()
    assert exit.value.code == 2 and "a fault in refshard" in capsys.readouterr().err


def test_a_rank_that_ends_with_records_unsent(cli, script):
    result = cli("run", "--nproc", 2, script("dist.barrier(); rank and __import__('posix')._exit(0)"))
    assert result.status == 2 and "rank 1 ended before sending all records" in result.stderr


def test_an_exception_from_a_signal_handler_is_the_scripts_wherever_it_lands(watch):
    watch(
        """
        import signal
        from refshard_sim.capture import recorder
        def on_alarm(*_):
            raise TimeoutError  # <- error
        signal.signal(signal.SIGALRM, on_alarm)
        recorder.take_snapshot = lambda *_: signal.raise_signal(signal.SIGALRM)
        spread(torch.ones(2), Replicate()) + 1
        """,
        nproc=1,
    )
