"""Local terms of a Partial that are read as if they were its value.

`to_local()` of a Partial is legitimate when the script goes on to reduce the term itself. So the term is followed
through plain ops. It is reported only if it reaches Python, and nothing made from it ever reaches another rank.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from refshard_sim.bridge.interception import on_reading_values
from refshard_sim.bridge.op_facts import OpFacts, leaves
from refshard_sim.bridge.patching import guarded
from refshard_sim.bridge.snapshots import storage_of
from refshard_sim.capture.aliasing import Alarm
from refshard_sim.capture.records import Operation

# A parameter trained on such terms derives from one more at each step. The first few tell the story.
_MOST_PER_TENSOR = 4


class _Term:
    def __init__(self, taken: Operation, alarm: Alarm) -> None:
        self.taken = taken
        self.alarm = alarm
        self.was_read = False
        self.is_accounted_for = False

    def conclude(self) -> None:
        if self.was_read and not self.is_accounted_for:
            self.is_accounted_for = True
            message = (
                f"to_local() of {self.taken.inputs[0].form} gives one rank's term of a pending reduction. The script "
                "reads that term, or something made from it, and never reduces it. Use full_tensor() on every rank."
            )
            self.alarm("partial-read", message, self.taken)

    __del__ = conclude


class PartialTerms:
    """Follows the storages that derive from such terms."""

    def __init__(self, alarm: Alarm, on_fault: Callable[[Exception], None]) -> None:
        self._alarm = alarm
        self._on_fault = on_fault
        self._by_storage = WeakIdKeyDictionary()
        self._all: weakref.WeakSet[_Term] = weakref.WeakSet()
        self.any = False
        """Whether the script has ever taken such a term. Until then, following them costs nothing."""

    def note_taken(self, partial: torch.Tensor, taken: Operation) -> None:
        """The script has called `to_local()` on `partial`."""
        if not self.any:
            self.any = True
            on_reading_values(guarded(self._note_read, self._on_fault))
        term = _Term(taken, self._alarm)
        self._all.add(term)
        self._mark(partial, [term])

    def note_op(self, facts: OpFacts, args: Any, kwargs: Any, result: Any) -> None:
        """A plain op has run."""
        arguments = facts.bind(args, kwargs)
        terms = self._terms_in([value for name, value in arguments.items() if name not in facts.unread])
        for output in facts.outputs(arguments, result) if terms else ():
            if isinstance(output, torch.Tensor):
                self._mark(output, terms)
            elif isinstance(output, int | float | complex):
                for term in terms:
                    term.was_read = True

    def note_handed_on(self, tensors: object) -> None:
        """These tensors have entered a collective, or a DTensor."""
        for term in self._terms_in(tensors):
            term.is_accounted_for = True

    def finish(self) -> None:
        """The script has ended."""
        for term in list(self._all):
            term.conclude()

    def _note_read(self, tensor: torch.Tensor) -> None:
        for term in self._terms_in(tensor):
            term.was_read = True

    def _mark(self, tensor: torch.Tensor, terms: list[_Term]) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._by_storage[storage] = list(dict.fromkeys(self._terms_in(tensor) + terms))[:_MOST_PER_TENSOR]

    def _terms_in(self, values: object) -> list[_Term]:
        storages = [storage_of(leaf) for leaf in leaves(values) if isinstance(leaf, torch.Tensor)]
        found = [self._by_storage.get(storage, ()) for storage in storages if storage is not None]
        return [term for terms in found for term in terms if not term.is_accounted_for]
