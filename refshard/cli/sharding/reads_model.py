"""`refshard reads PATH`: what does it cost to load a whole model on another mesh?"""

from collections.abc import Callable, Sequence

import numpy as np

from refshard.cli.output import print_json, print_table
from refshard.cli.sharding.model_input import LayoutFlags, open_model
from refshard.cli.sharding.model_report import defect_keys_json, warn_of_keys
from refshard.cli.sharding.rank_report import exact_total, mesh_json, say
from refshard.dtypes import IntArray
from refshard.models.model import is_shapes_file, read_model
from refshard.models.plan_reads import plan_reads
from refshard.models.reads import ModelReads
from refshard.releases import get_release
from refshard.text import counted, format_bytes


def report(
    source: str, keys: list[str] | None, saved: LayoutFlags, wanted: LayoutFlags, dtype: str, torch: str, as_json: bool
) -> None:
    """Plan from a checkpoint's own chunks, or from shapes and the placements that they would be saved with."""
    if is_shapes_file(source) or saved.placements or saved.mesh or saved.ranks:
        model = open_model(source, keys, dtype)
        saved_rules, rules = saved.rules(model), wanted.rules(model)
        plan = plan_reads(saved_rules, rules, shapes=model, torch=torch)
    else:
        from refshard.storage import open_checkpoint

        checkpoint = open_checkpoint(source)
        model = read_model(checkpoint, keys=keys or ())
        rules = wanted.rules(model)
        plan = plan_reads(checkpoint.matching(keys or ()), rules, torch=torch)
    if as_json:
        print_json({"torch": get_release(torch).name, **_document(plan)})
    else:
        _print_summary(plan)


def _document(plan: ModelReads) -> dict[str, object]:
    return {
        "tensors": plan.tensors,
        "wanted": {"mesh": mesh_json(plan.mesh)},
        "counts": plan.counts,
        "bytes_needed": plan.bytes_needed,
        "bytes_read": plan.bytes_read,
        "amplification": plan.amplification,
        "imbalance": plan.imbalance,
        "busiest_file": plan.busiest_file and dict(zip(("name", "bytes"), plan.busiest_file)),
        "defects": defect_keys_json(plan.defects),
    }


def _print_summary(plan: ModelReads) -> None:
    files, ranks = counted(len(plan.files), "file"), counted(plan.mesh.size, "rank")
    say(f"{counted(plan.tensors, 'tensor')}, from {files} to {ranks}")
    print()
    on_mesh = plan.mesh.on_mesh
    _print_spread(
        [
            ("reads", plan.counts[on_mesh], "{:,.0f}".format),
            ("needed", plan.bytes_needed[on_mesh], format_bytes),
            ("fetched", plan.bytes_read[on_mesh], format_bytes),
        ]
    )
    print()
    cause = ", since torch fetches whole saved chunks" if plan.amplification > 1 else ""
    say(f"Read amplification: {plan.amplification:.2f}{cause}.")
    say(f"Imbalance: rank {plan.bytes_read.argmax():,} fetches {plan.imbalance:.2f} times the mean.")
    if plan.busiest_file:
        say(f"Busiest file: {plan.busiest_file[0]} serves {format_bytes(plan.busiest_file[1])}.")
    warn_of_keys(plan.defects)


def _print_spread(rows: Sequence[tuple[str, IntArray, Callable[[float], str]]]) -> None:
    """The least, median, most and total of each named array over ranks."""
    columns = ("least", "median", "most", "all ranks")
    cells = [
        [
            name,
            *(
                show(float(statistic))
                for statistic in (values.min(), np.median(values), values.max(), exact_total(values))
            ),
        ]
        for name, values, show in rows
    ]
    print_table(("per rank", *columns), cells, right=columns)
