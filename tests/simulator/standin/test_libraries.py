"""Other libraries' kernels on the stand-in, and what is said of those that it lacks."""

import importlib.util
import io
import sys
import textwrap
from pathlib import Path

import pytest

from refshard.training.wording import describe
from refshard_sim import standin
from refshard_sim.ranks.script import Job, run_job
from refshard_sim.standin.libraries import apex_optimizers, flash_attention
from refshard_sim.standin.libraries.importing import Finder
from refshard_sim.watch import compare_script, run_script

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.mark.parametrize(
    ("library", "replaced"),
    [
        ("apex", "Apex's FusedLAMB"),
        ("flash", "flash-attn's rotary embedding"),
        ("deepspeed", "DeepSpeed's CPUAdam"),
        ("triton", "the Triton kernel rms_norm"),
    ],
)
def test_kernels_agree_with_plain_torch(library, replaced, monkeypatch, tmp_path):
    if library in ("deepspeed", "triton") and not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    result = run_job(Job(str(SCRIPTS / f"{library}_kernels.py")), output=io.StringIO())
    assert result.ok, result.describe_failures()
    assert replaced in result.endings[0].replaced


def test_a_report_lists_what_was_called_and_no_more():
    report = run_script(SCRIPTS / "fused_training.py", nproc=1, output=io.StringIO())
    assert not report.findings
    assert standin.describe_replaced(report.to_json()["replaced"]).endswith(
        ": Apex's FusedAdam, Apex's FusedRMSNorm, flash-attn's attention, flash-attn's rotary embedding."
    )


def test_kernels_can_be_widened_and_have_their_dropout_turned_off():
    comparison = compare_script(SCRIPTS / "fused_training.py", nproc=2, steps=2, precision="wide")
    assert comparison.exit_status == 0 and "qkv.weight" in comparison.compared, describe(comparison)


def test_a_spawned_worker_can_run_the_scripts_imports(tmp_path):
    script = """
        import multiprocessing
        import flash_attn

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process()
            worker.start()
            worker.join()
            assert worker.exitcode == 0
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    result = run_job(Job(str(tmp_path / "script.py")), output=io.StringIO())
    assert result.ok, result.describe_failures()


@pytest.fixture
def cause_of(monkeypatch, tmp_path):
    """What is said to be missing when some code raises, with a package `liger_kernel` that is installed."""
    package = tmp_path / "site-packages" / "liger_kernel"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("def first(values): return values[0]\ndef call(function): function()")
    (package / "native.py").write_text("raise OSError('undefined symbol')")
    finder = Finder({**apex_optimizers.MODULES, **flash_attention.MODULES}, {}, {})
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    monkeypatch.syspath_prepend(package.parent)

    def cause(code):
        with pytest.raises(Exception) as raised:
            exec(textwrap.dedent(code), {"__name__": "script"})
        return standin.missing_stand_in(raised.value)

    yield cause
    for name in [name for name in sys.modules if name.startswith(("apex", "flash_attn", "liger_kernel"))]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import deep_ep.buffer", "DeepEP"),
        ("from apex import parallel", "apex.parallel"),
        ("import apex; apex.optimizers.FusedNovoGrad([])", "Apex's FusedNovoGrad"),
        ("import liger_kernel.native", "Liger Kernel"),
        ("raise ImportError('Please install transformer-engine.')", "Transformer Engine"),
        ("try: import deep_ep\nexcept ImportError: raise RuntimeError('This needs deep_ep.')", "DeepEP"),
        ("import ctypes; ctypes.CDLL('/nowhere/libcudart.so')", "a library that needs libcudart.so"),
    ],
)
def test_what_is_missing_is_named(code, name, cause_of):
    assert f"no stand-in for {name}:" in str(cause_of(code))


@pytest.mark.parametrize(
    "code",
    [
        "import liger_kernel; liger_kernel.first([])",
        "import liger_kernel; liger_kernel.call(lambda: 1 / 0)",
        "from liger_kernel import frist",
        "from apex.optimizers import FusedAdan",
        "import flash_attn.bert_paddin",
        "import flash_attn; flash_attn.flash_attn_func(1)",
        "from os import triton",
        "import my_models.deep_ep",
        "raise ImportError('This needs a newer liger_kernel.')",
        "assert False, 'x must be a CUDA tensor'",
        "try: import deep_ep\nexcept ImportError: raise ValueError('The width is odd.')",
        "try: import deep_ep\nexcept ImportError: from os import fallback",
    ],
)
def test_a_scripts_own_fault_is_not_a_missing_kernel(code, cause_of):
    assert cause_of(code) is None


def test_the_scripts_own_module_is_not_replaced(cause_of, tmp_path):
    (tmp_path / "site-packages" / "apex.py").write_text("height = 3")
    assert cause_of("import apex; 1 / (apex.height - 3)") is None and sys.modules["apex"].height == 3
