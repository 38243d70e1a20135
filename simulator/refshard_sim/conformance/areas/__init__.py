"""One module per area, each with an `AREA`. They import no torch: their torch side is in the bridge."""

import importlib
from typing import Any

from refshard.errors import InputError
from refshard.text import quoted, suggestion
from refshard_sim.conformance.area import Area

AREA_NAMES = ("layout", "redistribute", "cost", "reads", "sharded-tensor", "save-plan", "state-dict", "fsdp", "ops")


def get_area(name: str) -> Area[Any]:
    """The area with this name."""
    known = name.strip().lower().replace("_", "-")
    if known not in AREA_NAMES:
        raise InputError(f"{quoted(name)} is not an area. {suggestion(known, AREA_NAMES)}")
    area: Area[Any] = importlib.import_module(f"{__name__}.{known.replace('-', '_')}").AREA
    return area
