"""`refshard layout PATH`: what does each rank hold of a whole model, and what would go wrong?"""

import numpy as np

from refshard.cli.output import print_json, print_table
from refshard.cli.sharding.model_report import defect_keys_json, describe_model, name_keys, rules_json
from refshard.cli.sharding.rank_report import exact_total, print_rank_table, say
from refshard.layout.patterns import PlacementRules
from refshard.models.hazards import Affected, ModelHazard
from refshard.models.holdings import ModelLayout, UnevenTensors, layout_model
from refshard.models.model import Model
from refshard.render.wording import format_index
from refshard.text import counted, format_bytes, format_shape

_MOST_ROWS = 10


def report(model: Model, rules: PlacementRules, torch: str, rank: int | None, as_json: bool) -> None:
    held = layout_model(model, rules, torch=torch)
    if rank is not None:
        held.mesh.coordinate(rank)  # Refuses one outside the world.
    if as_json:
        print_json({**rules_json(rules), **_document(held)})
        return
    say(f"{describe_model(model)}, on mesh {held.mesh}")
    print()
    _print_ranks(held, rank)
    print()
    say(f"Imbalance: rank {held.bytes.argmax():,} holds {held.imbalance:.2f} times the mean.")
    if idle := int((held.bytes[held.mesh.on_mesh] == 0).sum()):
        say(f"Holding nothing at all: {counted(idle, 'rank')}.")
    if held.replicated:
        say(f"Not sharded: {name_keys(held.replicated)}.")
    _print_uneven(held.uneven)
    for hazard in held.hazards:
        _print_hazard(hazard, held.release.name)
    if not held.hazards:
        print()
        say(f"No known defect of torch {held.release.name} in distributing, gathering, saving or loading these.")


def _print_ranks(held: ModelLayout, only: int | None) -> None:
    def row(rank: int) -> list[object]:
        if (coordinate := held.mesh.coordinate(rank)) is None:
            return ["off the mesh", "0", "0 B", "0 B"]
        sizes = (format_bytes(int(column[rank])) for column in (held.bytes, held.padding_bytes))
        return [format_index(coordinate), f"{held.counts[rank]:,}", *sizes]

    print_rank_table(
        ["coordinate", "tensors", "size", "padding"],
        row,
        np.flatnonzero(held.mesh.on_mesh) if only is None else np.array([only]),
        notable=[held.bytes, held.padding_bytes],
        right=["tensors", "size", "padding"],
        total=["", "", *(format_bytes(exact_total(column)) for column in (held.bytes, held.padding_bytes))],
    )


def _print_uneven(uneven: list[UnevenTensors]) -> None:
    if not uneven:
        say("Every tensor divides evenly.")
        return
    rows = [
        [
            name_keys(tensors.keys),
            format_shape(tensors.layout.shape),
            f"{format_shape(tensors.smallest)} to {format_shape(tensors.largest)}",
            f"{tensors.empty_ranks:,} of {tensors.layout.mesh.size:,}",
        ]
        for tensors in uneven[:_MOST_ROWS]
    ]
    print()
    print_table(["uneven tensors", "shape", "shards", "empty ranks"], rows, right=["empty ranks"])
    if len(uneven) > _MOST_ROWS:
        say(f"{_MOST_ROWS} of {len(uneven):,} kinds shown. --json lists them all.")


def _print_hazard(hazard: ModelHazard, torch: str) -> None:
    print()
    say(f"Warning: torch {torch} has a known defect here ({hazard.defect.id}), in {' and '.join(hazard.calls)}")
    say(f"- {hazard.defect.cause}", indent="  ")
    for group in hazard.affected[:_MOST_ROWS]:
        tensors = f"{name_keys(group.keys)}, {format_shape(group.layout.shape)} as {group.layout}"
        say(f"- {tensors}: {', or '.join(_remedies(group)) or 'no layout avoids it'}.", indent="  ")
    if len(hazard.affected) > _MOST_ROWS:
        say(f"- {_MOST_ROWS} of {len(hazard.affected):,} kinds shown. --json lists them all.")


def _remedies(affected: Affected) -> list[str]:
    remedies = []
    if affected.avoiding:
        order = " with the mesh's ranks in ascending order" if affected.sorts_ranks else ""
        remedies.append(f"use {affected.avoiding}{order}")
    if affected.padded_shape:
        remedies.append(f"pad to {format_shape(affected.padded_shape)}")
    return remedies


def _tensors_json(tensors: Affected | UnevenTensors) -> dict[str, object]:
    return {"keys": tensors.keys, "shape": tensors.layout.shape, "placements": str(tensors.layout)}


def _avoid_json(affected: Affected) -> dict[str, object]:
    return _tensors_json(affected) | {
        "use": affected.avoiding and str(affected.avoiding),
        "rules": affected.rules,
        "sort_ranks": affected.sorts_ranks,
        "padded_shape": affected.padded_shape,
    }


def _document(held: ModelLayout) -> dict[str, object]:
    defects = defect_keys_json({hazard.defect: hazard.keys for hazard in held.hazards})
    return {
        "torch": held.release.name,
        "tensors": len(held.model),
        "model_bytes": held.model.nbytes,
        "bytes": held.bytes,
        "padding_bytes": held.padding_bytes,
        "counts": held.counts,
        "imbalance": held.imbalance,
        "replicated": held.replicated,
        "uneven": [
            _tensors_json(group)
            | {"smallest": group.smallest, "largest": group.largest, "empty_ranks": group.empty_ranks}
            for group in held.uneven
        ],
        "defects": [
            entry | {"calls": hazard.calls, "avoid": list(map(_avoid_json, hazard.affected))}
            for entry, hazard in zip(defects, held.hazards)
        ],
    }
