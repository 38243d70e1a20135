"""`export --dtype`: which tensors may be cast, and the config that goes with the result."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from refshard.dtypes import as_dtype, is_floating
from refshard.errors import InputError
from refshard.storage.checkpoint import Checkpoint
from refshard.storage.entries import StoredTensor
from refshard.storage.formats.safetensors_header import json_object
from refshard.text import quoted

_TARGETS = "bfloat16", "float16", "float32", "float64"
_SCALE = re.compile(r"scal(e|ing)|absmax|amax|quant_(map|state)|\bSCB\b|_extra_state", re.IGNORECASE)
_ONE_OF_SEVERAL = re.compile(r"-of-\d+\.\w+$")
_REPAIR = "Export it without --dtype, or dequantize it first with the library that quantized it."


def cast_target(source: Checkpoint, dtype: str | None) -> str | None:
    """The name of `dtype`, once it is seen that the cast keeps what the tensors mean."""
    if dtype is None:
        return None
    target = as_dtype(dtype).name
    if target not in _TARGETS:
        raise InputError(f"--dtype {target} would need scales or rounding rules. Choose from {', '.join(_TARGETS)}.")
    cast = {tensor.key for tensor in source.tensors.values() if is_castable(tensor)}
    for weight, scale in _scaled_weights(source):
        if weight in cast or scale in cast:
            raise InputError(
                f"{quoted(weight)} is quantized, and {quoted(scale)} may be its scale. "
                f"--dtype applies no scales, so the values would be wrong. {_REPAIR}"
            )
    if (fp8 := _first_fp8(source)) and source.is_one_file and _ONE_OF_SEVERAL.search(source.files[0]):
        raise InputError(f"{quoted(fp8)} is fp8, and another of the model's files may hold its scale. Give the folder.")
    return target


def is_castable(tensor: StoredTensor) -> bool:
    return is_floating(tensor.dtype) and not tensor.dtype.names


def _first_fp8(source: Checkpoint) -> str | None:
    return next((tensor.key for tensor in source.tensors.values() if tensor.dtype_name.startswith("float8")), None)


def _scaled_weights(source: Checkpoint) -> Iterator[tuple[str, str]]:
    """Pairs of a quantized tensor and a key that may be its scale. Keys that were not chosen count too.

    No format ties the two together, so for fp8, which is nearly always scaled, any doubt is enough.
    """
    entries, scales_in = source.all_entries, defaultdict(list)
    for key in (named_scales := list(filter(_SCALE.search, entries))):
        for module in _modules_above(key):
            scales_in[module].append(key)
    other_in = {_modules_above(key)[0]: key for key in entries if not key.endswith(("weight", "bias"))}
    for key, following in itertools.pairwise([*sorted(entries), ""]):
        tensor, module = entries[key], _modules_above(key)[0]
        if not isinstance(tensor, StoredTensor):
            continue
        is_narrow_float = tensor.dtype_name.startswith(("float8", "float4"))
        is_packed = tensor.ndim >= 2 and re.fullmatch(r"u?int(8|16|32)", tensor.dtype_name)
        scales = list(scales_in[module]) if is_narrow_float or is_packed else []
        if is_narrow_float and not scales:
            scales = named_scales[:1]
            if following.startswith((f"{key}.", f"{key}_")):
                scales.append(following)
            if key.endswith("weight") and module in other_in:
                scales.append(other_in[module])
        yield from ((key, scale) for scale in scales if scale != key)


def _modules_above(key: str) -> list[str]:
    """`a.b` and `a` for `a.b.c`. A key with no dot has the one named by nothing."""
    parts = key.rsplit(".", 2)
    return [".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)] or [""]


def config_for_dtype(data: bytes, source: Checkpoint, dtype: str) -> bytes:
    """A config.json that names `dtype`, since `from_pretrained` casts the weights to the one that it names."""
    try:
        config = json_object(data)
    except ValueError as error:
        raise InputError(f"--dtype must be written into --config, but {error}. Give the model's config.json.") from None
    if "torch_dtype" not in config:
        config["dtype"] = dtype
    for part in _configs_in(config):
        if part.get("quantization_config") and (fp8 := _first_fp8(source)):
            raise InputError(f"--config says that {quoted(fp8)} is quantized, and --dtype applies no scales. {_REPAIR}")
        part.update({name: dtype for name in ("dtype", "torch_dtype") if name in part})
    return f"{json.dumps(config, indent=2)}\n".encode()


def _configs_in(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A model's config, and those of its parts."""
    yield config
    for name, part in config.items():
        is_of_a_part = isinstance(part, dict) and (name.endswith("_config") or "model_type" in part)
        if is_of_a_part and name != "quantization_config":
            yield from _configs_in(part)
