import io
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from refshard.errors import UnavailableError
from refshard_sim.ranks.script import Job, run_job
from refshard_sim.watch import run_script

LACKING = [] if hasattr(torch.library, "get_kernel") else ["torch.library.get_kernel"]
SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "script.py"
        path.write_text("import torch\n" + textwrap.dedent(body))
        return str(path)

    return write


@pytest.mark.parametrize(("name", "nproc"), [("devices.py", 2), ("nccl.py", 3), ("training.py", 4)])
def test_a_script_for_gpus_passes_its_own_checks_and_has_no_finding(name, nproc, tmp_path):
    report = run_script(SCRIPTS / name, [str(tmp_path)], nproc=nproc, output=io.StringIO())
    assert [finding.message + finding.detail for finding in report.findings] == []
    assert report.finished and report.device == "stand-in" and report.lacking == LACKING


def test_the_stand_in_needs_no_watching():
    result = run_job(Job(str(SCRIPTS / "devices.py"), nproc=2), output=io.StringIO())
    assert result.ok, result.describe_failures()


def test_a_script_for_cpus_is_left_alone(script):
    body = """
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from torch.utils.data import DataLoader
        from refshard_sim import standin

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        [batch] = DataLoader(torch.ones(2, 2), 2, num_workers=1, pin_memory=True)
        model = fully_shard(torch.nn.Linear(2, 2))
        model(batch.to("cpu")).sum().backward()
        torch.optim.Adam(model.parameters()).step()
        dist.barrier()
        assert model.weight.device_mesh.device_type == "cpu" and model.weight.grad.is_cpu
        assert model.weight.device_mesh.get_group() is dist.group.WORLD
        assert not standin.is_used() and not torch.overrides.has_torch_function([batch])
    """
    result = run_job(Job(script(body), nproc=2), output=io.StringIO())
    assert result.ok, result.describe_failures()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("import transformer_engine.pytorch", "Transformer Engine"),
        ("from flash_attn.modules.mha import MHA", "flash_attn.modules"),
        ("torch.cuda.CUDAGraph()", "CUDA graphs"),
        ("torch._sparse_semi_structured_mm(*torch.ones(3, 2, 2).cuda())", "the CUDA kernel of aten::_sparse_semi"),
        ("torch.cuda.current_blas_handle()", "CUDA itself"),
    ],
)
def test_what_has_no_stand_in_is_no_finding(line, cause, script):
    with pytest.raises(UnavailableError, match=f"script.py:2: there is no stand-in for .*{cause}") as raised:
        run_job(Job(script(line)), output=io.StringIO())
    assert f"line 2, in <module>\n    {line}" in str(raised.value)


def test_a_name_that_this_torch_lacks_is_reported(script):
    body = """
        from refshard_sim.standin import kernels, patching
        kernels.TABLE["torch.cuda.no_such_call"] = patching.Wrap(print)
        torch.ones(1).cuda()
    """
    report = run_script(script(body), nproc=1, output=io.StringIO())
    assert report.to_json()["lacking"] == ["torch.cuda.no_such_call", *LACKING]


@pytest.mark.long
def test_a_seed_reaches_the_gpus_in_a_process_that_was_forked_after_cuda_had_started():
    program = (
        "import torch; from refshard_sim import standin; torch.cuda._is_in_bad_fork = lambda: True; standin.install();"
        "torch.manual_seed(7); print(torch.cuda.initial_seed())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "7\n"


def test_an_error_after_a_fallback_is_the_scripts_own(script):
    body = """
        try:
            torch.cuda.CUDAGraph()
        except Exception:
            torch.ones(2).cuda() + torch.ones(3).cuda()
    """
    assert [ending.kind for ending in run_job(Job(script(body)), output=io.StringIO()).endings] == ["error"]
