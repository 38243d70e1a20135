"""A script behaves as it does under torchrun: the same script says the same under both launchers."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent / "scripts/surroundings.py"


def facts(text):
    return sorted(line for line in text.splitlines() if line.startswith("fact "))


@pytest.fixture
def standard_input(tmp_path):
    """Returns a function that puts fresh text on this process's standard input."""
    kept = os.dup(0)

    def fill():
        (tmp_path / "input").write_text("typed")
        with open(tmp_path / "input") as file:
            os.dup2(file.fileno(), 0)

    yield fill
    os.dup2(kept, 0)
    os.close(kept)


@pytest.fixture
def default_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("command", "seed"),
    [
        pytest.param(["job/surroundings.py", "SIGTERM"], None, marks=pytest.mark.long),
        (["-m", "job.surroundings", "SIGINT"], "0"),
    ],
)
def test_the_same_surroundings(command, seed, cli, tmp_path, monkeypatch, standard_input, default_ctrl_c):
    (tmp_path / "job").mkdir()
    shutil.copy(SCRIPT, tmp_path / "job")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONHASHSEED", seed) if seed else monkeypatch.delenv("PYTHONHASHSEED")
    standard_input()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    real = subprocess.run([*torchrun, "--nproc-per-node", "2", *command], capture_output=True, text=True, timeout=600)
    for file in tmp_path.glob("*.[01]"):
        file.unlink()

    standard_input()
    # Quiet for long enough that stacks are sampled.
    monkeypatch.setattr("refshard_sim.watch.run.stalls.GROUP_STALL_SECONDS", 0.1)
    monkeypatch.setenv("QUIET_SECONDS", "2")
    monkeypatch.setenv("LAUNCHER", str(os.getpid()))
    ours = cli("run", "--nproc-per-node", 2, *command)

    assert facts(ours.stdout) == facts(real.stdout) and facts(ours.stderr) == facts(real.stderr)
    assert f"fact 1 shares its hash ({bool(seed)},)" in ours.stdout and "fact 0 exit handler (True,)" in ours.stdout
    assert ours.status == 128 + signal.Signals[command[-1]] and f"Interrupted by {command[-1]}" in ours.stdout


def test_findings_outlive_an_interruption_and_a_handler_may_use_collectives(cli, script):
    path = script(f"""
        import signal
        signal.signal(signal.SIGTERM, lambda *_: (dist.barrier(), print("saved"), sys.exit(1)))
        DTensor.from_local(torch.ones(2) * rank, mesh)
        dist.barrier()
        rank or os.kill({os.getpid()}, signal.SIGTERM)
        time.sleep(600)
    """)
    result = cli("run", "--nproc", 2, "--keep-going", "--json", path)
    assert result.status == 1 and [finding["kind"] for finding in result.json["findings"]] == ["replicas-differ"]
    assert result.json["interrupted"] == "SIGTERM" and not result.json["finished"] and result.stderr.count("saved") == 2


def test_exit_handlers_run_after_an_error(cli, tmp_path):
    (tmp_path / "fails.py").write_text("import atexit; atexit.register(print, 'cleaned up'); 1 / 0")
    assert cli("run", "--nproc", 1, tmp_path / "fails.py").stdout.startswith("cleaned up\n")


def test_a_function_mode_of_the_scripts_sees_no_op_that_cpp_calls(watch):
    body = """
        seen = []
        class Listing(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                seen.append(function)
                return function(*args, **kwargs or {})

        weight = torch.ones(3, requires_grad=True)
        edges = [torch.autograd.graph.get_gradient_edge((weight * 2).sum())]  # With no tensor, the mode stays on.
        gradients = [torch.ones(())]
        with Listing():
            torch.autograd.grad(edges, [torch.autograd.graph.get_gradient_edge(weight)], gradients)
        assert seen and not [function for function in seen if isinstance(function, torch._ops.OpOverload)], seen
    """
    watch(body, nproc=1)
