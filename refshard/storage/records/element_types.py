"""Every dtype that a checkpoint can hold, under the names that each format gives it."""

import numpy as np

from refshard.dtypes import DTYPES, DType

# Numpy has no arithmetic for these, so they are structured dtypes that keep the stored bytes.
_PACKED: dict[str, DType] = {
    "complex32": np.dtype([("real", "f2"), ("imag", "f2")]),
    "float4_e2m1fn_x2": np.dtype([("pair", "u1")]),
}

ELEMENT_TYPES = DTYPES | _PACKED
"""Keyed by torch's name."""

STORAGE_CLASSES = {
    "float64": "DoubleStorage", "float32": "FloatStorage", "float16": "HalfStorage", "bfloat16": "BFloat16Storage",
    "int64": "LongStorage", "int32": "IntStorage", "int16": "ShortStorage", "int8": "CharStorage",
    "uint8": "ByteStorage", "bool": "BoolStorage", "complex128": "ComplexDoubleStorage",
    "complex64": "ComplexFloatStorage",
}  # fmt: skip
"""`torch.save` names these dtypes by their storage class, and the rest beside an untyped storage."""

SAFETENSORS_CODES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8",
    "float8_e4m3fn": "F8_E4M3", "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0", "float4_e2m1fn_x2": "F4",
}  # fmt: skip

MOST_DIMS = 32
MOST_ELEMENTS = 2**56
"""Keeps every sum of offsets, and every size in bytes, inside an int64."""


def is_shape(value: object) -> bool:
    """Whether a value from a file is a tensor's shape, within our limits."""
    if not isinstance(value, tuple | list) or len(value) > MOST_DIMS:
        return False
    elements = 1
    for length in value:
        if type(length) is not int or not 0 <= length <= MOST_ELEMENTS:
            return False
        elements *= length or 1
    return elements <= MOST_ELEMENTS
