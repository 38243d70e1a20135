"""What the modules of a script that takes no optimizer step put out."""

from typing import NamedTuple

from refshard.training.measuring.activations import Agreement, PointKey
from refshard.training.measuring.trace import StepActivations
from refshard.training.wording import format_module


class Output(NamedTuple):
    key: PointKey
    ranks: tuple[int, ...]
    agreement: Agreement | None
    """None if no part of it could be found on the ranks."""

    @property
    def name(self) -> str:
        return format_module(self.key.module) + (f"[{self.key.path}]" if self.key.path else "")

    @property
    def title(self) -> str:
        return f"the {self.key.point} of {self.name}"


def outputs_of(trace: StepActivations) -> list[Output]:
    """The results of the top-level calls or, if those are each rank's own loss, the last tensor before them."""
    results = [key for key, point in trace.reference.items() if point.first.is_top and key.point == "output"]
    keys = [key for key in results if trace.reference[key].first.value.shape]
    if results and not keys:
        keys = [key for key, _ in trace.forward_points[-1:]] or results
    return [
        Output(key, tuple(trace.candidate[key].calls) if key in trace.candidate else (), trace.compare(key))
        for key in keys
    ]
