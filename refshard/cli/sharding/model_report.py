"""What the reports on a whole model print alike."""

from collections.abc import Mapping, Sequence

from refshard.cli.sharding.rank_report import defects_json, mesh_json, say
from refshard.defects import Defect
from refshard.layout.patterns import PlacementRules
from refshard.models.model import Model
from refshard.text import counted, format_bytes, quoted


def describe_model(model: Model) -> str:
    return f"{counted(len(model), 'tensor')}, {format_bytes(model.nbytes)}"


def name_keys(keys: Sequence[str]) -> str:
    return keys[0] + (f" and {len(keys) - 1:,} more" if keys[1:] else "")


def warn_of_keys(defects: Mapping[Defect, list[str]]) -> None:
    for defect, keys in defects.items():
        print()
        say(f"Warning: torch gets {counted(len(keys), 'tensor')} wrong here, such as {quoted(keys[0])}. {defect}")


def defect_keys_json(defects: Mapping[Defect, list[str]]) -> list[dict[str, object]]:
    return [entry | {"keys": keys} for entry, keys in zip(defects_json(defects), defects.values())]


def rules_json(rules: PlacementRules) -> dict[str, object]:
    return {"mesh": mesh_json(rules.mesh), "placements": rules.texts}
