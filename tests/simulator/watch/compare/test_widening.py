"""A widened script sees what it sees in its own precision, and computes in float32."""

import io
import json
from pathlib import Path

import pytest

from refshard_sim.ranks.script import Job, run_job

SCRIPT = Path(__file__).parent / "scripts/narrow_floats.py"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_script_sees_its_own_dtypes_copies_and_bits_and_no_tensor_is_left_narrow(device, tmp_path):
    seen = {}
    for precision in ("native", "wide"):
        report = tmp_path / precision
        result = run_job(Job(str(SCRIPT), (device, str(report), precision), nproc=1), output=io.StringIO())
        assert result.ok, result.describe_failures()
        seen[precision] = json.loads(report.read_text())
    assert seen["wide"] == seen["native"]


def test_clipped_master_weights_under_autocast_and_compression_agree_to_float32s_rounding(passes):
    body = """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
        model = DDP(nn.Sequential(mlp(), nn.Linear(4, 999), nn.Linear(999, 999)).cuda().bfloat16())
        model.register_comm_hook(None, bf16_compress_hook)
        masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
        optimizer = torch.optim.AdamW(masters, 1e-2)
        for _ in range(3):
            with torch.autocast("cuda", torch.bfloat16):
                output = model(own(torch.randn(8, 6, generator=data)).cuda())
            assert output.dtype == torch.bfloat16
            output.float().square().mean().backward()
            for master, weight in zip(masters, model.parameters()):
                master.grad, weight.grad = weight.grad.float(), None
            nn.utils.clip_grad_norm_(masters, 1e-3)
            optimizer.step()
            for master, weight in zip(masters, model.parameters()):
                weight.data.copy_(master)
    """
    assert passes(body, backend="nccl", precision="wide").resolution.typical < 2e-5


def test_bits_that_are_written_cannot_be_widened_and_the_script_is_judged_in_its_own_precision(passes):
    body = """
        model = mlp().bfloat16()
        for weight in model.parameters():
            weight.data.view(torch.int16).bitwise_and_(-2)
        model = DDP(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(own(torch.randn(8, 6, generator=data)).bfloat16()).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    assert "bits of 16-bit floats" in passes(body, warnings=["not-widened"]).warnings[0].message
