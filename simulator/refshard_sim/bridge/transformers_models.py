"""A `transformers` model from its config alone."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import huggingface_hub.constants
import torch
import transformers
from huggingface_hub.errors import OfflineModeIsEnabled

from refshard.errors import InputError, warn
from refshard.text import quoted, without_secrets

# These choose code to run or further files to read, at any depth of a config. None changes a tensor's shape.
_NAMES_CODE = re.compile(r"_?(attn|experts)_implementation(_\w+)?|auto_map|custom_pipelines|configuration_files")
_HEAD = re.compile(r"(For[A-Z]\w*|LMHeadModel)$")


def build_on_meta_device(source: str) -> Any:
    """The model that a config's file, folder or Hub name describes, with no storage.

    Only the config itself is fetched. Nothing that it names is fetched or run.
    """
    try:
        path = source if os.path.isfile(source) else transformers.utils.cached_file(source, "config.json")
        fields = json.loads(Path(path).read_bytes(), object_hook=_without_code)
        with _hub_closed():
            config = _config_of(fields)
            with torch.device("meta"):
                return _model_class(config)._from_config(config, attn_implementation="eager")
    except Exception as error:  # A bad value fails wherever in its model it is first used.
        raise InputError(f"transformers cannot build a model from {quoted(source)}: {_cause(error)}") from None


def _config_of(fields: dict[str, Any]) -> Any:
    """A config from its fields. It goes through a file, as only `from_pretrained` corrects an old config fully."""
    if "model_type" not in fields and "pretrained_cfg" not in fields:  # timm's configs have the second instead.
        raise LookupError("it has no model_type.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_code(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not _NAMES_CODE.fullmatch(name)}


@contextmanager
def _hub_closed() -> Iterator[None]:
    """Keep the Hub closed. Some models look up a backbone by its name, or load a kernel, while they are built."""
    with (
        mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
        mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"),
    ):
        try:
            yield
        except OfflineModeIsEnabled:
            raise LookupError(
                "it names a part of the model on the Hub, and nothing that a config names is fetched. "
                "Put that part's own config in its place, as under backbone_config."
            ) from None


def _cause(error: Exception) -> str:
    return without_secrets(str(error).strip() or repr(error))


def _model_class(config: Any) -> Any:
    """The class that the config names, which has its head. Failing that, the nearest of its `model_type`."""
    # FSDP2 renames a class that it wraps, and `save_pretrained` has written that name.
    names = [name.removeprefix("FSDP") for name in config.architectures or ()]
    if named := next(filter(None, map(_library_class, names)), None):
        return named
    family = type(config).__name__.removesuffix("Config")
    with_same_head = (_library_class(family + head[0]) for head in map(_HEAD.search, names) if head)
    found = next(filter(None, with_same_head), None) or _usual_class(config)
    if names:
        warn(
            f"transformers {transformers.__version__} has no architecture {quoted(names[0])}. These are the shapes of "
            f"{found.__name__}, without any tensor that the other adds. A checkpoint would give them all."
        )
    return found


def _library_class(name: str) -> Any:
    found = getattr(transformers, name, None) if name[:1].isupper() else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _usual_class(config: Any) -> Any:
    """A causal language model, or else the bare one."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    found = (causal if type(config) in causal else transformers.MODEL_MAPPING)[type(config)]
    return found[0] if isinstance(found, tuple) else found
