"""The first place at which two runs part: a module, in the forward or the backward pass."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from refshard.numerics.noise import magnitude
from refshard.text import format_ranks
from refshard.training.comparison import Parting
from refshard.training.groups import format_groups
from refshard.training.matching.names import ModuleNames, is_inside, lineage
from refshard.training.measuring.activations import (
    Agreement,
    PointKey,
    agreement,
    distinct,
    goes_with_its_values,
    points_of,
    unsummed_branch,
)
from refshard.training.measuring.patterns import is_near
from refshard.training.records.schema import Place
from refshard.training.runs import Runs
from refshard.training.wording import format_module, format_place

_SAMPLED_ROWS = 16


class StepActivations:
    """One step's activations in both runs, compared as they are asked for."""

    def __init__(self, runs: Runs, names: ModuleNames, step: int) -> None:
        self._runs = runs
        calls = [call for part in runs.reference.step(step) for call in part.calls]
        order = list(dict.fromkeys(module for call in calls for module in call.modules))
        self.reference = points_of(runs.reference, step, order)
        self.candidate = points_of(runs.candidate, step, order, names)
        self._jittered = [points_of(record, step, order) for record in (*runs.jittered, *runs.tipped)]
        self._agreements: dict[tuple[PointKey, bool], Agreement | None] = {}

    def compare(self, key: PointKey, backward: bool = False) -> Agreement | None:
        if key in self.candidate and (key, backward) not in self._agreements:
            jittered = [run[key] for run in self._jittered if key in run]
            found = agreement(self._runs, self.reference[key], self.candidate[key], jittered, backward)
            self._agreements[key, backward] = self._paired(key, found) if backward and found else found
        return self._agreements.get((key, backward))

    def _paired(self, key: PointKey, found: Agreement) -> Agreement:
        """Check that each gradient came back to its own call. Sorted, two microbatches' agree even if swapped."""
        forward = self.compare(key) if found.holds and not found.summed_over else None
        if forward is None or not forward.holds or forward.summed_over:
            return found
        if goes_with_its_values(self.reference[key], self.candidate[key], 2 * (found.allowance + forward.allowance)):
            return found
        detail = "has the reference's values, but they go to other samples or microbatches"
        return found._replace(error=math.inf, cause="permutation", detail=detail)

    def _comparable(self, keys: Sequence[PointKey], backward: bool) -> list[tuple[PointKey, Agreement]]:
        """The points that could be compared. Scalars are left out, as a rank's loss need not be the reference's."""
        found = [(key, self.compare(key, backward)) for key in keys if self.reference[key].first.value.shape]
        return [(key, agreement) for key, agreement in found if agreement]

    def place(self, key: PointKey) -> Place | None:
        return self.candidate.get(key, self.reference[key]).first.place

    def _title(self, key: PointKey) -> str:
        return f"the {key.point} of {format_module(key.module)}{format_place(self.place(key))}"

    @cached_property
    def forward_points(self) -> list[tuple[PointKey, Agreement]]:
        return self._comparable(list(self.reference), backward=False)

    @cached_property
    def forward(self) -> Parting | None:
        """Where the forward passes part for good. Ranks may lay out a module's insides in any way that ends well."""
        points = self.forward_points
        healed = {key.module for key, agreement in points if key.point == "output" and agreement.holds}
        if not points or points[-1][1].holds:
            return self._never_summed(*points[-1]) if points and self._is_unsummed(points[-1][1]) else None
        at = next(
            at
            for at, (key, agreement) in enumerate(points)
            if not agreement.holds and (at == len(points) - 1 or healed.isdisjoint(lineage(key.module)))
        )
        key, found = points[at]
        found = found if found.detail else self._with_branch(key, found)
        lines = [f"The runs first part in the forward pass, at {self._title(key)}."]
        if found.detail:
            lines.append(f"There it {found.detail}.")
        before, last = next(
            ((other, agreement) for other, agreement in reversed(points[:at]) if agreement.holds), (None, None)
        )
        if before and last and last.summed_over and not found.detail:
            lines.append(f"Before that, {self._title(before)} {_once_summed(last)}.")
        elif before:
            lines.append(f"Up to {self._title(before)}, they agree.")
        is_explained = bool(found.detail or (last and last.summed_over))
        cause = "summed" if is_explained and not found.detail else found.cause
        keys = list(self.reference)
        between = keys[keys.index(before) if before else 0 : keys.index(key)]
        after = tuple(other.module for other in between if other.point == "output")
        return Parting("forward", key.module, self.place(key), tuple(lines), is_explained, after, cause)

    def _with_branch(self, key: PointKey, found: Agreement) -> Agreement:
        """Look for a missing sum in a residual branch. The input is in every rank's output, so their sum is no test."""
        entry = next((other for other, _ in self.forward_points if other[:2] == (key.module, "input")), None)
        if entry is None or key.point != "output":
            return found
        expected, actual = ([points[entry], points[key]] for points in (self.reference, self.candidate))
        if (partition := unsummed_branch(self._runs, expected, actual, found.allowance)) is None:
            return found
        detail = f"is its input plus a term that {_once_summed(found._replace(summed_over=partition))}"
        return found._replace(cause="summed", detail=detail.removesuffix(" after it"))

    def _is_unsummed(self, last: Agreement) -> bool:
        """Whether the last output is a partial sum that goes into the loss as it is."""
        backward = self._backward_points
        return last.summed_over is not None and bool(backward) and not backward[0][1].holds

    def _never_summed(self, key: PointKey, found: Agreement) -> Parting:
        line = f"The runs first part in the forward pass: {self._title(key)} {_once_summed(found)}."
        return Parting("forward", key.module, self.place(key), (line,), is_explained=True, cause="summed")

    @cached_property
    def _backward_points(self) -> list[tuple[PointKey, Agreement]]:
        keys = [key for key, point in self.reference.items() if point.first.gradient]
        order = {key: (self.reference[key].first.backward_order, -at) for at, key in enumerate(keys)}
        return self._comparable(sorted(keys, key=order.__getitem__), backward=True)

    def backward(self, module: str) -> Parting | None:
        """Where the gradient that reaches `module` went wrong, or None if it arrives right."""
        points = self._backward_points
        owners = [at for at, (key, _) in enumerate(points) if key.point == "output" and is_inside(module, key.module)]
        if not owners:
            return None
        at = owner = max(owners, key=lambda index: len(points[index][0].module))
        scale = points[0][1].factor

        def is_right(agreement: Agreement) -> bool:
            return (
                agreement.holds
                and not agreement.summed_over
                and is_near(agreement.factor, scale, 2 * agreement.allowance)
            )

        if is_right(points[at][1]):
            return None
        while at and not is_right(points[at - 1][1]):
            at -= 1
        key, found = points[at]
        if found.holds and at == 0:  # Right once summed from the start, as under a loss that ranks share out.
            key, found = next((point for point in points[: owner + 1] if not point[1].holds), (key, found))
            if found.holds:
                return None
        return self._backward_parting(key, found, scale, points[at - 1][0] if at else None)

    def _backward_parting(self, key: PointKey, found: Agreement, scale: float, before: PointKey | None) -> Parting:
        lines = [f"The runs first part in the backward pass, at the gradient of {self._title(key)}."]
        cause = "unknown"
        if found.holds and found.summed_over:
            cause = "summed"
            lines.append(f"That gradient {_once_summed(found)}.")
        elif found.holds:
            lines.append(f"From there on, gradients are {found.factor / scale:.4g} times what those before lead to.")
        elif found.cause == "permutation":
            cause = found.cause
            lines.append(f"That gradient {found.detail}.")
        elif before is None and not found.detail:
            weights = self._weights_by_rank(key, found.allowance)
            cause = "sample-weights" if weights else cause
            lines.append(weights or "That is the first gradient, so look at the loss.")
        if before:
            lines.append(f"Back to {self._title(before)}, they agree.")
        return Parting("backward", key.module, self.place(key), tuple(lines), is_explained=found.holds, cause=cause)

    def _weights_by_rank(self, key: PointKey, allowance: float) -> str | None:
        """An explanation, if each rank's rows are the reference's times a factor of that rank's own."""
        point = self.candidate.get(key)
        theirs = distinct(self.reference[key].load(backward=True))
        if point is None or len({array.shape[-1] for array in theirs}) > 1:
            return None
        rows = np.concatenate([array.reshape(-1, array.shape[-1]) for array in theirs]).astype(np.float64)
        lengths = np.linalg.norm(rows, axis=1)
        weights: dict[str, list[int]] = {}
        for ranks, arrays in point.load(backward=True).items():
            for array in (array for array in arrays if array.any()):
                own = array.reshape(-1, array.shape[-1]).astype(np.float64)
                own = own[own.any(axis=1)][:_SAMPLED_ROWS]
                if own.shape[1] != rows.shape[1] or own.shape[1] < 2:
                    return None
                nearest = (own @ rows.T / np.where(lengths, lengths, 1)).argmax(axis=1)
                factor = magnitude(own) / (magnitude(rows[nearest]) or 1)
                if magnitude(own - factor * rows[nearest]) > 2 * allowance * magnitude(own):
                    return None
                weights.setdefault(f"{factor:.3g}", []).extend(ranks)
        if len(weights) < 2:
            return None
        mean = sum(float(factor) * len(ranks) for factor, ranks in weights.items()) / sum(map(len, weights.values()))
        told = list(weights.items())[:4]
        shown = ", ".join(f"{float(factor) / mean:.4g} on {format_ranks(ranks)}" for factor, ranks in told)
        return (
            f"The loss weighs samples unequally, by {shown}, where the reference weighs them alike.\n"
            "That is what a mean over each rank's or microbatch's own count of tokens does: divide by the total count."
        )

    @property
    def enters_alike(self) -> bool:
        """Whether the first tensor that any module is given, or puts out, agrees."""
        return any(found.holds for _, found in self.forward_points[:1])

    @property
    def parts_at_the_loss(self) -> bool:
        """Whether the forward passes agree, and the gradient that comes back to a top-level call's result does not."""
        first = self._backward_points[:1]
        tops = {key.module for key, point in self.reference.items() if point.first.is_top}
        return self.forward is None and any(key.module in tops and not found.holds for key, found in first)

    @property
    def is_backward_right(self) -> bool:
        points = self._backward_points
        return bool(points) and all(agreement.holds for _, agreement in points)


def _once_summed(found: Agreement) -> str:
    assert found.summed_over is not None
    groups, title = format_groups(found.summed_over.groups), found.summed_over.title
    return f"is right only once summed over {groups}: an all-reduce over {title} may be missing after it"
