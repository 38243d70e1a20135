"""The cases that `refshard conform` takes from the database: of all ops, or of chosen ones."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence

from refshard.defects.aten.verdicts import matching_names
from refshard.errors import InputError, UnavailableError
from refshard.text import quoted, suggestion
from refshard_sim.conformance.op_db.checking import ask
from refshard_sim.conformance.op_db.trial import Case
from refshard_sim.conformance.worlds import JobWorlds, Worlds

WORLD_SIZES = (2, 3, 4, 6)
"""Most dims of the samples are 5 long, which these cut unevenly. The last two leave a shard empty."""
_LEAST_CASES_PER_OP = 4


def select_ops(worlds: Worlds, globs: Sequence[str]) -> list[str]:
    """The installed database's ops that the globs match, or all."""
    names: list[str] = ask(worlds, "bridge.op_db:op_names")
    for glob in globs:
        if not matching_names(glob, names):
            raise InputError(f"torch's op database has no op {quoted(glob)}. {suggestion(glob, names)}")
    return list(dict.fromkeys(name for glob in globs for name in matching_names(glob, names))) or names


def sampled_cases(
    worlds: Worlds, globs: Sequence[str], asked_sizes: Sequence[int] | None, seed: int, count: int, gaps: Counter[str]
) -> Iterator[Case]:
    """Cases of each op in turn, in an order that the seed decides. An op that was named and has none goes in `gaps`."""
    sizes = worlds.sizes(asked_sizes or (None if isinstance(worlds, JobWorlds) else WORLD_SIZES))
    names = select_ops(worlds, globs)
    random.Random(seed).shuffle(names)
    obstacles: list[str] = []
    per_op = max(-(-count // len(names)), _LEAST_CASES_PER_OP)
    for turn in itertools.count():
        for name in list(names):
            cases = ask(worlds, "conformance.op_db.planning:first_cases", name, seed + turn, sizes, per_op)
            if isinstance(cases, str):
                names.remove(name)
                obstacles.append(f"{name}, since {cases}")
                if globs:
                    gaps[f"the op {obstacles[-1]}"] += 1
            else:
                yield from cases
        if not names:
            raise UnavailableError(f"there is no case of {obstacles[0]}")
