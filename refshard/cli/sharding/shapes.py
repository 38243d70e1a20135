"""`refshard shapes`: write a model's shapes file."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from refshard.atomic_write import write_text_atomically
from refshard.cli import options
from refshard.cli.output import JsonFlag, print_json, require_packages
from refshard.cli.sharding.model_report import describe_model
from refshard.dtypes import dtype_name
from refshard.errors import InputError
from refshard.models.model import Model, is_shapes_file, read_model
from refshard.models.shapes_file import is_transformers_config, load_json
from refshard.text import printable, quoted


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A checkpoint, safetensors, or a transformers config: its file, its folder or a name on the Hub.",
        ),
    ],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="The file to create. Default: standard output.")
    ] = None,
    keys: options.KeysOption = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="Write this for every floating-point tensor.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the shapes file that `layout`, `redistribute` and `reads` take. No weights are read or downloaded.

    Example: refshard shapes path/to/config.json --out model.json
    """
    cast = None if dtype is None else dtype_name(dtype)
    if out is not None and os.path.lexists(out):
        raise InputError(f"{quoted(str(out))} exists, and may hold placements. Remove it, or name another file.")
    model = _read(source).matching(keys or ())
    for key, tensor in model.tensors.items():
        if cast is not None and "float" in tensor.dtype:
            model.tensors[key] = tensor._replace(dtype=cast)
    text = model.to_json()
    if out is None:
        print(text, end="")
        return
    write_text_atomically(out, text)
    if as_json:
        print_json({"path": str(out), "tensors": len(model), "model_bytes": model.nbytes})
    else:
        print(printable(f"Wrote {out}: {describe_model(model)}."))


def _read(source: str) -> Model:
    if not _names_a_config(source):
        return read_model(source)
    require_packages("shapes", "builds the model from its config", ["torch", "transformers"], "transformers")
    from refshard_sim.bridge.transformers_models import build_on_meta_device

    try:
        return read_model(build_on_meta_device(source))
    except InputError as error:
        if os.path.exists(source):
            raise
        raise InputError(f"no file or folder is named {quoted(source)}, and as a name on the Hub, {error}") from None


def _names_a_config(source: str) -> bool:
    """A folder with weights is read for what they really are, whatever its config says."""
    if "://" in source:
        return False
    path = Path(source)
    if path.is_dir():
        has_weights = any(path.glob("*.safetensors")) or any(path.glob("*.metadata"))
        return (path / "config.json").is_file() and not has_weights
    if is_shapes_file(source):
        return is_transformers_config(load_json(path))
    return not path.exists() and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)) and not path.parent.exists()
