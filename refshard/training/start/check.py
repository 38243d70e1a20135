"""The start of every tensor together: its faults, and what the reference may be given."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from refshard.text import format_ranks
from refshard.training.comparison import Caution, TrainingFinding
from refshard.training.matching.matcher import Matching
from refshard.training.matching.wholes import Whole
from refshard.training.records.schema import START
from refshard.training.start.tensor import FEW_ELEMENTS, StartFault, TensorStart, UnusedDraws
from refshard.training.wording import format_names


@dataclass(frozen=True)
class Start:
    """Each tensor that does not start as the reference's is in one of the lists."""

    matching: Matching
    faults: tuple[TrainingFinding, ...]
    drawn: tuple[Whole, ...]
    """Tensors that both runs drew at random, so that the reference may be given the candidate's."""
    unexplained: tuple[Whole, ...]
    """Parameters of which it is not known whether both runs drew them."""
    odd_buffers: tuple[Whole, ...]
    """Buffers that may be meant to differ: each rank has its own, or they are not saved with the model."""
    warnings: tuple[Caution, ...]

    @property
    def left_alone(self) -> frozenset[str]:
        return frozenset(whole.name for whole in (*self.unexplained, *self.odd_buffers))


def check_start(matching: Matching) -> Start:
    faults, drawn, spreads = [], [], {}
    unexplained: list[Whole] = []
    odd_buffers: list[Whole] = []
    unused = UnusedDraws(matching.reference), UnusedDraws(matching.candidate)
    for whole in matching.wholes:
        tensor = TensorStart(whole, matching.candidate.world_size, *unused)
        if not tensor.pieces:
            continue
        fault = next(tensor.faults(), None)
        is_per_rank = fault is not None and fault.cause in ("replicas-differ", "missing", "clones")
        if fault and whole.kind == "buffer" and (is_per_rank or not whole.first.declared.persistent):
            odd_buffers.append(whole)
        elif fault:
            faults.append(_finding(whole, fault))
        elif tensor.differing and tensor.is_drawn:
            drawn.append(whole)
            spreads[whole.name] = tensor.spread(tensor.differing)
        elif tensor.differing:
            (unexplained if whole.kind == "parameter" else odd_buffers).append(whole)
    twins, warnings = _twins(matching, drawn)
    warnings += _spread_warnings({name: ratio for name, ratio in spreads.items() if ratio != 1})
    return Start(matching, (*faults, *twins), tuple(drawn), tuple(unexplained), tuple(odd_buffers), tuple(warnings))


def _finding(whole: Whole, fault: StartFault) -> TrainingFinding:
    headline = f"at the start: the {whole.kind} {whole.name} differs on {format_ranks(fault.ranks)}"
    return TrainingFinding(whole.kind, whole.name, START, fault.ranks, headline, fault.cause, fault.text)


def _twins(matching: Matching, drawn: Sequence[Whole]) -> tuple[list[TrainingFinding], list[Caution]]:
    """Tensors that differ in the reference, and that ranks drew from one seed.

    Experts that start alike are one expert twice. Layers of different pipeline stages that do are less harmful.
    """
    by_values: dict[object, list[Whole]] = defaultdict(list)
    for whole in matching.wholes if drawn else ():
        if whole.kind == "parameter" and whole.candidate and whole.candidate[0].held.constant is None:
            by_values[whole.candidate[0].held.shape, whole.candidate[0].held.digest].append(whole)
    redrawn = set(drawn)
    pairs = [
        (first, other)
        for first, *others in by_values.values()
        for other in others
        if other in redrawn and other.first.digest != first.first.digest and math.prod(other.shape) >= FEW_ELEMENTS
    ]
    advice = "Seed each rank's draws differently, or draw the whole model and cut it."
    first_stage = _first_stage(matching) if pairs else set()
    faults, names = [], []
    for first, other in pairs:
        ranks = _holders(first) | _holders(other)
        if ranks <= first_stage:
            text = f"It is a clone of {first.name}, since their ranks draw from one seed.\n{advice}"
            faults.append(_finding(other, StartFault(tuple(sorted(ranks)), "clones", text)))
        else:
            names.append(other.name)
    if not names:
        return faults, []
    message = f"Other ranks' layers start with the same values as {format_names(names)}. {advice}"
    return faults, [Caution("same-start", message, names[0])]


def _holders(whole: Whole) -> set[int]:
    return {rank for part in whole.candidate for rank in part.held.ranks}


def _first_stage(matching: Matching) -> set[int]:
    """The ranks that run the reference's first layer. All of an expert's do, and a later pipeline stage's do not."""
    by_module = {whole.module: whole for whole in matching.wholes if whole.kind == "parameter"}
    calls = (call for part in matching.reference.step(min(1, matching.reference.steps)) for call in part.calls)
    entry = next((by_module[module] for call in calls for module in call.modules if module in by_module), None)
    helds = [part.held for part in entry.candidate] if entry else []
    ran = matching.candidate.modules_run
    return {rank for held in helds for rank in held.ranks if held.name.rpartition(".")[0] in ran[rank]}


def _spread_warnings(ratios: dict[str, float]) -> list[Caution]:
    if not ratios:
        return []
    message = (
        f"The ranks draw {format_names(list(ratios))} with another spread than the reference: "
        f"{next(iter(ratios.values())):.2g} times as wide for the first. Does its scale follow a shard's shape?"
    )
    return [Caution("start-spread", message, next(iter(ratios)))]
