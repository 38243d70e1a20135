"""Some steps of a record, as a record of their own."""

from dataclasses import replace
from typing import TypeVar

from refshard.training.records.reader import Record
from refshard.training.records.schema import START, RecordedStep

T = TypeVar("T")


class StepWindow(Record):
    """It starts with the values that step `after` left. It has no channels, since their steps are not renumbered."""

    def __init__(self, whole: Record, after: int, steps: int) -> None:
        super().__init__(whole.folder)
        self.whole, self.after, self.steps = whole, after, steps
        self.steps_by_rank = [steps] * self.world_size
        self.headers = [replace(one, steps_asked=len(self.taken_steps), final_step=None) for one in self.headers]

    def step(self, number: int) -> list[RecordedStep]:
        parts = self.whole.step(self.after + number)
        if not self.after or number > START + 1:
            return parts
        if number not in self._loaded:
            self._loaded[number] = [
                RecordedStep(values=part.values) if number == START else replace(part, groups=first.groups)
                for part, first in zip(parts, self.whole.step(START + 1))
            ]
        return self._loaded[number]

    def channel(self, name: str, kind: type[T]) -> list[list[T]]:
        return [[] for _ in self.ranks]
