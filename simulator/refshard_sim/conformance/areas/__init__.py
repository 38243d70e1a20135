"""One module per area, each with an `AREA`. They import no torch: their torch side is in the bridge."""

import importlib
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from refshard.defects.aten.verdicts import published_verdicts
from refshard.defects.training.entry import RELEASES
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
OP_DB, TRAINING = "op-db", "training"
_ALL_NAMES = (*AREA_NAMES, OP_DB, TRAINING, *_GPU_AREA_NAMES)


def default_areas(device: str) -> list[str]:
    """Every area. `offload` and `stand-in` are about GPUs. `op-db` and `training` need a release that was swept."""
    release = nearest_release(version("torch")).name
    swept = [
        name
        for name, is_swept in {OP_DB: published_verdicts(release), TRAINING: release in RELEASES}.items()
        if is_swept
    ]
    return [*AREA_NAMES, *swept, *(_GPU_AREA_NAMES if device == "cuda" else [])]


def case_counts(areas: Sequence[str] | None, cases: int, device: str) -> dict[str, int]:
    """How many cases each area gets. `training` costs twenty times as much, and gets fewer unless it is named."""
    if areas is not None:
        return {get_area(name).name: cases for name in areas}
    return {name: -(-cases // 20) if name == TRAINING else cases for name in default_areas(device)}


def get_area(name: str) -> Area[Any]:
    """The area with this name."""
    known = name.strip().lower().replace("_", "-")
    if known not in _ALL_NAMES:
        raise InputError(f"{quoted(name)} is not an area. {suggestion(known, _ALL_NAMES)}")
    area: Area[Any] = importlib.import_module(f"{__name__}.{known.replace('-', '_')}").AREA
    return area
