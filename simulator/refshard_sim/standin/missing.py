"""What has no stand-in, and telling that from a fault of the script."""

import dis
import importlib.util
import re
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from refshard.errors import UnavailableError

# Packages whose work is done by their own GPU kernels, by the name that they are imported under.
_GPU_PACKAGES = {
    "causal_conv1d": "causal-conv1d",
    "cupy": "CuPy",
    "deep_ep": "DeepEP",
    "deep_gemm": "DeepGEMM",
    "flash_attn_2_cuda": "flash-attn's extension",
    "flash_attn_3": "flash-attn 3",
    "flash_attn_interface": "flash-attn 3",
    "flashinfer": "FlashInfer",
    "fused_layer_norm_cuda": "Apex's extension for norms",
    "grouped_gemm": "grouped_gemm",
    "liger_kernel": "Liger Kernel",
    "mamba_ssm": "Mamba",
    "pynvml": "NVML",
    "transformer_engine": "Transformer Engine",
    "transformer_engine_torch": "Transformer Engine",
    "triton": "Triton",
    "xformers": "xFormers",
}
# The modules of Apex and flash-attn that `libraries` does not provide. Any other name that they lack is a misspelling.
_LEFT_OUT = re.compile(
    r"apex\.(fp16_utils|fused_dense|mlp|parallel|transformer|contrib\.[a-zA-Z]\w*|optimizers\.fused_(novo|mixed)\w+)"
    r"|flash_attn\.(cute|flash_attn_triton\w*|flash_blocksparse\w+|fused_softmax|models|modules|utils"
    r"|layers\.patch_embed|ops\.(activations|fused_dense|triton\.(k_activations|linear|mlp)))"
)
# What torch and its extensions say when a call gets past the stand-in, and what that call needs.
_COMPLAINTS = {
    r"Could not run '([\w:.]+)' with arguments from the '(?:CPU|CUDA)' backend": "the CUDA kernel of {}",
    r"""("\w*cpu\w*" not implemented for '(?:Half|BFloat16|Float8\w+)')""": "a kernel that CPUs lack ({})",
    r"(lib(?:cuda|cudart|cublas|cudnn|nccl|nvidia-ml|torch_cuda|c10_cuda)\.so)": "a library that needs {}",
    r"CUDA_HOME environment variable is not set": "a CUDA extension",
    r"must be a CUDA tensor|is_cuda\(\)": "a CUDA extension's kernel",
    r"not compiled with CUDA|not linked with support for cuda|Cannot initialize CUDA|Found no NVIDIA driver"
    r"|No CUDA GPUs are available|CUDA driver version is insufficient|doesn't have NCCL built in"
    r"|no GPUs found|module 'torch._C' has no attribute '_cuda_": "a call that reaches CUDA itself",
}


class NoStandInError(UnavailableError):
    """The script needs something that only a real GPU can do. That says nothing about whether the script is right."""


def no_stand_in(what: str, hint: str = "") -> NoStandInError:
    """The error for something that needs a real GPU."""
    return NoStandInError(
        f"there is no stand-in for {what}: it needs a real GPU. "
        f"Choose the plain PyTorch alternative in the script's settings, or run on GPUs with --device cuda.{hint}"
    )


def refusing(what: str) -> Callable[..., NoReturn]:
    """A table's entry for a function that has no stand-in."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise no_stand_in(what)

    return refuse


def is_left_out(module: str) -> bool:
    """Whether a provided package really has this module, and the stand-in does not."""
    return bool(_LEFT_OUT.fullmatch(module))


def missing_stand_in(error: BaseException) -> NoStandInError | None:
    """What the stand-in lacks, if that is why the script raised `error`."""
    for cause in _causes(error):
        if isinstance(cause, NoStandInError):
            return cause
        if package := _absent_package(cause):
            return _needing(package)
        if what := _left_out_module(cause) or _package_that_broke_on_import(cause) or _complaint_in(cause):
            return no_stand_in(what)
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that it was raised from. One that was only being handled at the time may be unrelated."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if _restates_its_context(error) else None)


def _restates_its_context(error: BaseException) -> bool:
    """Whether it quotes the error that was being handled, or asks for the module that was not found."""
    context = error.__context__
    if isinstance(context, ImportError):
        return _is_request_to_install(error) or (context.name or "").partition(".")[0].lower() in _words(error)
    return isinstance(context, NoStandInError) and str(context) in str(error)


def _words(error: BaseException) -> list[str]:
    return re.findall(r"\w+", str(error).lower().replace("-", "_"))


def _is_request_to_install(error: BaseException) -> bool:
    """Whether it is an `ImportError` that a library has worded itself. Python's own name their module."""
    return isinstance(error, ImportError) and error.name is None


def _absent_package(error: BaseException) -> str | None:
    """The GPU package that was asked for, and is not installed."""
    names = _words(error) if _is_request_to_install(error) else []
    if isinstance(error, ModuleNotFoundError) and error.name:
        names = [error.name]
    return next((name for name in names if name in _GPU_PACKAGES and not importlib.util.find_spec(name)), None)


def _needing(package: str) -> NoStandInError:
    if package == "triton":
        return NoStandInError("the script needs Triton. Install it, and its interpreter will run the kernels.")
    return no_stand_in(_GPU_PACKAGES[package], f" If {package} is only imported, installing it is enough.")


def _left_out_module(error: BaseException) -> str | None:
    return error.name if isinstance(error, ModuleNotFoundError) and is_left_out(error.name or "") else None


def _package_that_broke_on_import(error: BaseException) -> str | None:
    """The GPU package that raised while it was being imported, which cannot be the script's fault."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package, code = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code
        if package in _GPU_PACKAGES and code.co_name == "<module>" and "-packages" in code.co_filename:
            return _GPU_PACKAGES[package]
    return None


def _complaint_in(error: BaseException) -> str | None:
    if _is_raised_by_others_python(error):
        return None
    for pattern, what in _COMPLAINTS.items():
        if found := re.search(pattern, str(error)):
            return what.format(*found.groups())
    return None


def _is_raised_by_others_python(error: BaseException) -> bool:
    """Whether a `raise` or `assert` outside torch raised it.

    That code is told the GPUs, so it would raise there too.
    """
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return False
    return str(last.tb_frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", *_GPU_PACKAGES)
