"""How the cost of judging two records grows with their tensors, their steps and their ranks.

The records are written by hand, with no torch. Each layer has a weight that the ranks cut by rows, a bias that they
cut too, and a norm's gain of which each has a replica.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from refshard.training import compare_records
from tests.benchmarks.harness import format_seconds, median_time, report
from tests.training.records import drawn, write_record

ROWS, TURNS = 80, 2
BASE = {"tensors": 30, "steps": 3, "ranks": 2}
SIZES = {"tensors": (402, 4020), "steps": (20, 200), "ranks": (8, 80)}
EXIT_STATUS = {"right": 0, "wrong": 1, "other start": 2}


def write_pair(folder, kind, tensors, steps, ranks):
    whole, parts = {}, [{} for _ in range(ranks)]
    for layer in range(tensors // 3):
        weight = drawn(layer, ROWS, 4), drawn(10**6 + layer, ROWS, 4)
        bias = np.zeros(ROWS, np.float32), drawn(2 * 10**6 + layer, ROWS)
        gain = np.ones(4, np.float32), drawn(3 * 10**6 + layer, 4)
        names = [f"layers.{layer}.{name}" for name in ("up.weight", "up.bias", "norm.weight")]
        whole |= dict(zip(names, (weight, bias, gain)))
        weight = (drawn(4 * 10**6 + layer, ROWS, 4), weight[1]) if kind == "other start" else weight
        for rank, own in enumerate(parts):
            cut = [tuple(np.split(array, ranks)[rank] for array in pair) for pair in (weight, bias)]
            term = gain[1] + np.float32(rank - (ranks - 1) / 2) if kind == "wrong" else gain[1]
            own |= dict(zip(names, (*cut, (gain[0], term))))
    return write_record(folder / "one", [whole], steps), write_record(folder / "many", parts, steps)


def seconds_to_judge(kind, *all_sizes):
    """For each size, the least CPU time of some turns. They alternate, since a shared machine's speed drifts."""
    with tempfile.TemporaryDirectory() as folder:
        pairs = [write_pair(Path(folder, str(at)), kind, **sizes) for at, sizes in enumerate(all_sizes)]
        turns = [[median_time(lambda pair: compare_records(*pair), [pair]) for pair in pairs] for _ in range(TURNS)]
    assert all(found.exit_status == EXIT_STATUS[kind] for _, (found,) in turns[0]), (kind, all_sizes)
    return [min(seconds for seconds, _ in column) for column in zip(*turns)]


def main():
    for name in sys.argv[1:] or SIZES:
        few, many = SIZES[name]
        for kind in EXIT_STATUS:
            small, large = seconds_to_judge(kind, BASE | {name: few}, BASE | {name: many})
            figure = f"{format_seconds(small)} and {format_seconds(large)}, x{large / small:.1f}"
            report(f"judging {few:,} and {many:,} {name}, {kind}", figure, "at most x12", large <= 12 * small)


if __name__ == "__main__":
    main()
