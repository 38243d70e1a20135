"""What must differ on real GPUs, with the ways in which they differ imitated. No GPU is used."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import refshard_sim.watch.compare
from refshard.training.comparison import Comparison
from refshard_sim.ranks import Outcome, Pool, forkserver, sharing
from refshard_sim.ranks.processes import fork_server
from refshard_sim.ranks.script import Job
from refshard_sim.ranks.script.ending import ending_by_exception
from refshard_sim.ranks.script.gpus import placed_on_gpus
from refshard_sim.watch import compare_script
from tests.simulator.watch.releases import needs_average, not_on_torch_2_7

AS_ON_A_GPU = """
import refshard_sim.bridge.cuda
refshard_sim.bridge.cuda.is_on_real_gpu = lambda tensor: {is_real}
aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")
"""
TF32 = """
torch.backends.fp32_precision = "{precision}"
if torch.__version__ < "2.9":  # It ignores the line above.
    torch.backends.cuda.matmul.allow_tf32 = "{precision}" == "tf32"
def cut(tensor):
    return (tensor.contiguous().view(torch.int32) & -2**13).view(torch.float32)
library.impl("mm", lambda left, right: (cut(left)[:, :, None] * cut(right)).sum(1) * {factor}, "CPU")
spread(torch.randn(8, 16), Shard(0)) @ spread(torch.randn(16, 4), Replicate())  {mark}
"""
NORM = """
def layer_norm(input, shape, weight, bias, eps):
    variance, mean = torch.var_mean(input.float(), -1, correction=0, keepdim=True)
    return ((input - mean) * (scale := (variance + eps).rsqrt())).to(input.dtype), mean, scale
library.impl("native_layer_norm", layer_norm, "CPU")
F.layer_norm(spread(torch.randn(8, 16).bfloat16(), Shard(0)), [16])  {mark}
"""


@pytest.mark.parametrize(
    ("precision", "factor", "mark"),
    [("tf32", 1, ""), ("ieee", 1, "# <- wrong-value"), ("tf32", 1.02, "# <- wrong-value")],
)
def test_products_are_allowed_tf32s_rounding_where_it_is_on(precision, factor, mark, watch):
    watch(AS_ON_A_GPU.format(is_real=True) + TF32.format(precision=precision, factor=factor, mark=mark), nproc=2)


@pytest.mark.parametrize(("is_real", "mark"), [(True, ""), (False, "# <- wrong-dtype")])
def test_a_norms_statistics_are_float32_on_a_gpu(is_real, mark, watch):
    watch(AS_ON_A_GPU.format(is_real=is_real) + NORM.format(mark=mark), nproc=2)


@needs_average
def test_fsdps_gradients_are_read_once_its_streams_are_done_and_backward_keeps_the_scripts_thread(watch):
    body = """
from torch.distributed.fsdp import fully_shard
model, pending = fully_shard(torch.nn.Linear(4, 4), mesh=mesh), []
name = "reduce_scatter_single" if hasattr(dist.ProcessGroup, "reduce_scatter_single") else "_reduce_scatter_base"
reduce_scatter = getattr(dist.ProcessGroup, name)
def reduce_late(group, output, *args):
    (work := reduce_scatter(group, output, *args)).wait()
    pending.append((output, output.clone()))
    output.zero_()
    return work
setattr(dist.ProcessGroup, name, reduce_late)
torch.cuda.synchronize = lambda: [output.copy_(result / 2) for output, result in pending]
model.set_force_sum_reduction_for_comms(True)
model(torch.ones(4) * rank).sum().backward()
assert pending and not torch._C._is_multithreading_enabled()
"""
    assert watch(AS_ON_A_GPU.format(is_real=True) + body, nproc=2).checked["fsdp_reduce"] == 2


def tf32_in_a_record(folder):
    import torch

    from refshard.training.records.reader import Record
    from refshard_sim.capture.training.recorder import TrainingRecorder
    from refshard_sim.capture.training.settings import Recording
    from refshard_sim.watch import record

    record._Torchrun.has_real_gpu = True
    recorder = TrainingRecorder(Recording(folder, 1), record._Torchrun(folder))
    recorder.install()
    torch.backends.fp32_precision = "tf32"
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    recorder.finish()
    return Record(folder).headers[0].tf32


@not_on_torch_2_7("it has only the older way")
def test_a_record_notes_tf32_however_it_was_allowed(tmp_path):
    with Pool(1) as pool:
        assert pool.run(tf32_in_a_record, tmp_path).unwrap() == [True]


@pytest.fixture
def host_with(monkeypatch):
    def pretend(gpus, can_share):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(fork_server(), "count_gpus", lambda: gpus)
        monkeypatch.setattr(sharing, "can_share_gpus", lambda _: can_share)

    return pretend


def test_ranks_that_share_gpus_are_hosts_of_their_own(host_with):
    job = Job(__file__, nproc=4, device="cuda")
    host_with(3, can_share=True)
    places = [placed_on_gpus(job).environment(rank, 1, "cuda") for rank in range(4)]
    assert [(place["LOCAL_RANK"], place["CUDA_VISIBLE_DEVICES"]) for place in places] == [
        ("0", "0,1"),
        ("1", "0,1"),
    ] * 2
    assert len({place["NCCL_HOSTID"] for place in places}) == 4
    assert placed_on_gpus(replace(job, nproc=3)) == replace(job, nproc=3)
    host_with(3, can_share=False)
    assert placed_on_gpus(job) is None


@pytest.mark.parametrize(("can_share", "device", "note"), [(True, "cuda", "real GPUs"), (False, None, "no run used")])
def test_compare_puts_both_runs_on_gpus_or_neither(can_share, device, note, host_with, monkeypatch):
    def devices_of(_, request, __):
        return Comparison(2, 1, notes=[request.candidate.device, request.reference.device])

    host_with(1, can_share)
    monkeypatch.setattr(refshard_sim.watch.compare, "compare_jobs", devices_of)
    *devices, told = compare_script(__file__, nproc=2, device="cuda").notes
    assert devices == [device, device] and note in told


def test_gpus_are_counted_outside_the_process_that_forks_the_ranks(monkeypatch):
    server = os.getpid()
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0 if os.getpid() == server else 3)
    assert forkserver._Server.count_gpus(None) == 3


@pytest.mark.parametrize(("is_rank_spoilt", "kind"), [(True, "unavailable"), (False, "error")])
def test_cuda_that_our_own_fork_has_spoilt_is_no_finding(is_rank_spoilt, kind, monkeypatch):
    """The script's own forks, such as a DataLoader's workers, raise the same error."""
    monkeypatch.setattr("torch.cuda._is_in_bad_fork", lambda: is_rank_spoilt)
    assert ending_by_exception(RuntimeError("Cannot re-initialize CUDA in forked subprocess.")).kind == kind


def test_the_probe_passes_only_where_nccl_gives_the_right_numbers(monkeypatch):
    probe = sharing.can_share_gpus.__wrapped__
    assert not probe(1)
    monkeypatch.setattr(sharing, "Pool", lambda size, _, backend: Pool(size, "stand-in", backend))
    assert probe(1)
    monkeypatch.setattr(Pool, "run", lambda *_, **__: Outcome([(0, 1), (1, 0)], [], ["", ""]))
    assert not probe(1)


@pytest.mark.long
@not_on_torch_2_7("the stand-in cannot turn off the host's own autocast there, so one claim fails")
def test_make_gpu_says_that_it_ran_on_the_stand_in(tmp_path):
    command = [sys.executable, "-m", "tests.gpu", tmp_path, "claims"]
    subprocess.run(command, cwd=Path(__file__).parents[3], env={"CUDA_VISIBLE_DEVICES": ""}, check=True)
    report = (tmp_path / "report.md").read_text()
    assert "on the stand-in, with no GPU" in report and "| record | | | not run | |" in report
