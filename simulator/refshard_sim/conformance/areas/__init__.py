"""One module per area, each with an `AREA`. They import no torch: their torch side is in the bridge."""

import importlib
from importlib.metadata import version
from typing import Any

from refshard.defects.aten.verdicts import published_verdicts
from refshard.errors import InputError
from refshard.releases import nearest_release
from refshard.text import quoted, suggestion
from refshard_sim.conformance.area import Area

AREA_NAMES = (
    "layout",
    "redistribute",
    "cost",
    "reads",
    "sharded-tensor",
    "save-plan",
    "state-dict",
    "fsdp",
    "ops",
    "gradients",
)
_GPU_AREA_NAMES = ("offload", "stand-in")
OP_DB = "op-db"
_ALL_NAMES = (*AREA_NAMES, OP_DB, *_GPU_AREA_NAMES)


def default_areas(device: str) -> list[str]:
    """Every area. `offload` and `stand-in` are about GPUs, and `op-db` needs a release that has been swept."""
    is_swept = bool(published_verdicts(nearest_release(version("torch")).name))
    return [*AREA_NAMES, *([OP_DB] if is_swept else []), *(_GPU_AREA_NAMES if device == "cuda" else [])]


def get_area(name: str) -> Area[Any]:
    """The area with this name."""
    known = name.strip().lower().replace("_", "-")
    if known not in _ALL_NAMES:
        raise InputError(f"{quoted(name)} is not an area. {suggestion(known, _ALL_NAMES)}")
    area: Area[Any] = importlib.import_module(f"{__name__}.{known.replace('-', '_')}").AREA
    return area
