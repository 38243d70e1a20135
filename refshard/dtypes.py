"""Torch's dtypes as numpy dtypes."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refshard.errors import InputError
from refshard.text import quoted, suggestion

Array: TypeAlias = NDArray[Any]
IntArray: TypeAlias = NDArray[np.int64]
DType: TypeAlias = np.dtype[Any]

_NUMPY_NAMES = (
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip
_EXTENSION_NAMES = (
    "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
)  # fmt: skip


class _Dtypes(Mapping[str, DType]):
    """Importing `ml_dtypes` can take longer than a whole command, so it waits until one of its types is asked for."""

    def __getitem__(self, name: str) -> DType:
        if name in _EXTENSION_NAMES:
            import ml_dtypes

            scalar: type[np.generic] = getattr(ml_dtypes, name)
            return np.dtype(scalar)
        return _NUMPY_DTYPES[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_NUMPY_NAMES + _EXTENSION_NAMES)

    def __len__(self) -> int:
        return len(_NUMPY_NAMES + _EXTENSION_NAMES)

    def __or__(self, more: dict[str, DType]) -> Mapping[str, DType]:
        return ChainMap(more, self)  # type: ignore[arg-type]  # ChainMap writes only to its first mapping


_NUMPY_DTYPES: dict[str, DType] = {name: np.dtype(name) for name in _NUMPY_NAMES}
_KNOWN = frozenset(_NUMPY_DTYPES.values())
DTYPES = _Dtypes()
"""Keyed by torch's name, which is also numpy's."""

# Torch's reading wins where numpy has another: `float` is 32 bits, and so is `int`.
_ALIASES = {
    "float": "float32", "double": "float64", "half": "float16", "short": "int16", "int": "int32", "long": "int64",
    "cfloat": "complex64", "cdouble": "complex128", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32",
    "fp64": "float64", "f16": "float16", "f32": "float32", "f64": "float64",
    # As a printed spec abbreviates them.
    "b8": "bool", "c64": "complex64", "c128": "complex128",
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{name.replace("float8_", "f8"): name for name in _EXTENSION_NAMES[1:]},
}  # fmt: skip


def as_dtype(dtype: object) -> DType:
    """The numpy dtype for a name (`bfloat16`, `torch.float32`, `bf16`), a numpy dtype or a torch dtype."""
    if isinstance(dtype, np.dtype) and dtype in _KNOWN:
        return dtype
    return DTYPES[dtype_name(dtype)]


def dtype_name(dtype: object) -> str:
    """Torch's name for anything that `as_dtype` takes."""
    if isinstance(dtype, str) and dtype in _NUMPY_DTYPES:
        return dtype
    text = np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else str(dtype)
    name = text.strip().lower().rpartition(".")[2]
    found = _ALIASES.get(name, name)
    if found not in _NUMPY_NAMES + _EXTENSION_NAMES:
        raise InputError(f"dtype {quoted(text)} is not one that torch shards. {suggestion(name, DTYPES)}")
    return found


def same_size_dtype(name: str) -> DType:
    """The dtype with this name, or one of numpy's own with its size. Counting bytes need not load `ml_dtypes`."""
    return _NUMPY_DTYPES[name if name in _NUMPY_DTYPES else "float16" if name == "bfloat16" else "uint8"]


def is_floating(dtype: DType) -> bool:
    """Whether `dtype` is a real floating type. Numpy's `kind` does not say so for bfloat16 and fp8."""
    return dtype.kind not in "biuc"


def is_integral(dtype: DType) -> bool:
    """Whether `dtype` is an integer or boolean type."""
    return dtype.kind in "biu"


def accumulator(dtype: DType) -> DType:
    """The dtype to sum in. A bfloat16 running sum stalls at 256, so narrow floats widen to float32."""
    return DTYPES["float32"] if is_floating(dtype) and dtype.itemsize < 4 else dtype


def as_bytes(array: Array) -> NDArray[np.uint8]:
    """The raw bytes of each element, along a new last axis."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(*array.shape, array.dtype.itemsize)


def same_bits(first: Array, second: Array) -> bool:
    """Bit-for-bit equality: NaNs equal themselves, and the two zeros differ."""
    return first.dtype == second.dtype and first.shape == second.shape and first.tobytes() == second.tobytes()
