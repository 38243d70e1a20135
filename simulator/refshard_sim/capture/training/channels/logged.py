"""Recording the numbers that leave tensors, the numbers that are shown, and the samples that are evaluated.

The script gets its numbers as they are. Of its text only the numbers are kept, each with the words just before it.
"""

import inspect
import itertools
import os
import re
import sys
import threading
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from refshard.dtypes import Array
from refshard.training.checks.logs.entries import CHANNEL, Events, Forward, Number, Read, Shown
from refshard.training.records.schema import START, Place
from refshard_sim.bridge.exits import EXITS, readable, reporting
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.training import is_in_backward, on_module_call
from refshard_sim.capture.training.channels.outlets import Outlets
from refshard_sim.capture.training.data import LOSSES, named_arguments
from refshard_sim.capture.training.journal import Journal
from refshard_sim.capture.training.nests import tensors_in
from refshard_sim.capture.training.randomness import generator_state
from refshard_sim.ranks.sites import Site, is_hidden, position_of, stack_from
from refshard_sim.standin.patching import Wrap, apply

_MOST_IN_A_STEP = {"reads": 8192, "site": 1024, "forwards": 4096, "hashes": 65_536, "shown": 512}
_MOST_ELEMENTS, _MOST_SUMMED = 16, 2**16
_LONGEST_LINE, _MOST_NUMBERS, _LONGEST_LABEL = 4096, 64, 40
_NUMBER = re.compile(
    r"(?<=[ =])\d{1,3}(?:,\d{3})+(?![,.]?\d)|(?:(?<!\w)-)?\d+(?:\.\d*(?:e[-+]?\d+)?|e[-+]\d+)?|\b(?:nan|inf)\b",
    re.IGNORECASE,
)
_LABEL = re.compile(r"(?<![\w.])((?:[^\W\d][\w/@.-]*+ ?){1,3})[\s\"':=(\[]*$")
_UNIT = re.compile(r" ?([a-zA-Z]{1,4})\b(?![:=/])")


def record_logged(journal: Journal) -> None:
    logbook = _Logbook(journal)
    logbook.outlets.install()
    apply({f"torch.Tensor.{name}": Wrap(reporting(logbook.read, is_hidden)) for name in EXITS})
    intercept(torch.Tensor, "backward", logbook.backward)
    for name in LOSSES:
        intercept(F, name, logbook.loss)
    on_module_call(logbook.call)
    journal.before_complete.append(logbook.flush)


class _Logbook:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._thread = journal, threading.get_ident()
        self.outlets = Outlets(self, journal.recording.folder)
        self._events, self._order, self._step = Events(), itertools.count(1), START
        self._counts: Counter[object] = Counter()
        self._unfinished: dict[str, str] = {}
        """For each destination, the text since its last newline."""
        self._samples = self._depth = 0
        self._has_read = self._is_reentered = False

    @property
    def _is_on(self) -> bool:
        journal = self._journal
        is_script = threading.get_ident() == self._thread and journal.is_own_process and not journal.is_guarded
        return is_script and not journal.is_complete

    def flush(self) -> None:
        if any(vars(self._events).values()):
            self._journal.writer.append(CHANNEL, self._events)
        self._events = Events()

    def _has_room(self, kind: str, count: int = 1, key: str = "") -> bool:
        """Count an event, and say whether it is within the step's limit.

        This also moves on to a step that has begun. What comes between two steps belongs to the earlier.
        """
        journal = self._journal
        has_begun = journal.is_start_final and bool(journal.step.calls or journal.stepped)
        if (step := max(self._step, journal.number - (not has_begun))) != self._step:
            self.flush()
            self._step, self._counts = step, Counter()
        self._counts[kind, key] += count
        return self._counts[kind, key] <= _MOST_IN_A_STEP[kind]

    def read(self, result: Any, samples: int | None = None, key: str = "") -> None:
        if not self._is_on or is_in_backward() or (values := _values(result)) is None:
            return
        with self._journal.guard():
            site = _stack_hash(key)
            if not (self._has_room("site", key=site) and self._has_room("reads")):
                return
            self.outlets.look_for_libraries()
            self._has_read, samples = True, self._samples if samples is None else samples
            parts = [(str(at), value, samples) for at, value in enumerate(values[: _MOST_ELEMENTS + 1].tolist())]
            parts = parts if values.size <= _MOST_ELEMENTS else []
            if values.size > 1:
                parts.append(("sum", sum(values.tolist()), values.size))
            for name, value, count in parts:
                self._events.reads.append(Read(next(self._order), self._step, f"{site}.{name}", repr(value), count))

    def backward(self, original: Callable[..., Any], loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._is_on and not self._is_reentered and (value := readable(loss, 1)) is not None:
            self.read(value)
        return self._once(original, loss, *args, **kwargs)

    def loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = self._once(original, *args, **kwargs)
        if self._is_on and not self._is_reentered and (value := readable(loss, _MOST_SUMMED)) is not None:
            target = args[1] if len(args) > 1 else kwargs.get("target")
            is_classes = isinstance(target, torch.Tensor) and not target.is_floating_point()
            classes = readable(target) if is_classes and value.size == 1 else None
            self.read(value, None if classes is None else int((classes != kwargs.get("ignore_index", -100)).sum()))
        return loss

    def _once(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `original` and ignore nested calls: under a function mode, torch's functions call themselves by name."""
        was_reentered, self._is_reentered = self._is_reentered, True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_reentered = was_reentered

    def call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on or torch.jit.is_tracing():
            return original(module, *args, **kwargs)
        is_model = not (self._depth or is_in_backward()) and next(module.parameters(), None) is not None
        is_evaluation = is_model and not torch.is_grad_enabled()
        state = None
        if is_evaluation:
            with self._journal.guard():
                state = generator_state()
        self._depth += 1
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._depth -= 1
        if is_model and self._is_on:
            with self._journal.guard():
                inputs = tensors_in(named_arguments(module, args, kwargs))
                batch = next((tensor for _, tensor in inputs if tensor.ndim and not tensor.is_nested), None)
                self._note_forward(batch, is_evaluation, is_evaluation and state == generator_state())
        return result

    def _note_forward(self, batch: torch.Tensor | None, is_evaluation: bool, is_hashed: bool) -> None:
        self._samples = 0 if batch is None else batch.shape[0]
        if self._has_room("forwards"):
            rows = readable(batch) if is_hashed and self._has_room("hashes", self._samples) else None
            # Batches that are joined for the reference are padded with zeros.
            hashes = () if rows is None else tuple(zlib.crc32(row.tobytes().rstrip(b"\0")) for row in rows)
            self._events.forwards.append(Forward(next(self._order), self._step, self._samples, is_evaluation, hashes))

    def write(self, text: str, destination: str = "") -> None:
        if not (self._has_read and self._is_on):
            return
        pending = self._unfinished.pop(destination, "")
        if "\n" not in text and "\r" not in text and len(pending) + len(text) < _LONGEST_LINE:
            self._unfinished[destination] = pending + text
            return
        *lines, self._unfinished[destination] = re.split(r"[\r\n]", (pending + text)[: 16 * _LONGEST_LINE])
        self._unfinished[destination] = self._unfinished[destination][:_LONGEST_LINE]
        with self._journal.guard():
            for line in lines:
                self._show(line[:_LONGEST_LINE], destination)

    def track(self, values: Iterator[tuple[str, object]]) -> None:
        for name, value in values if self._is_on else ():
            if isinstance(value, torch.Tensor) and (value := readable(value, 1)) is not None:
                self.read(value, key=name)
            if (numbers := _values(value)) is not None and numbers.size == 1:
                with self._journal.guard():
                    self._show(f"{name} {numbers[0]}", "")

    def _show(self, line: str, destination: str) -> None:
        matches = list(itertools.islice(_NUMBER.finditer(line), _MOST_NUMBERS))
        if not matches or not self._has_room("shown"):
            return
        form = _stack_hash("".join(_NUMBER.sub("#", line).split()))
        numbers, digits = tuple(_labelled(line, matches)), " ".join(re.findall(r"\d+", destination))
        self._events.shown.append(Shown(next(self._order), self._step, form, _places(), numbers, digits))


def _labelled(line: str, matches: list[re.Match[str]]) -> Iterator[Number]:
    for match in matches:
        label = _LABEL.search(line[max(0, match.start() - _LONGEST_LABEL) : match.start()].removesuffix("tensor("))
        unit = _UNIT.match(line, match.end())
        yield Number(label[1].strip() if label else "", match[0].replace(",", ""), unit[1] if unit else "")


def _places() -> tuple[Place, ...]:
    """The line that shows a number and, if that is in a function with arguments, its caller. It may print for all."""
    stack = stack_from(sys._getframe())
    if (own := Site(stack).own_frame) is None:
        return ()
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    code = next(frame.f_code for frame in frames if (frame.f_code.co_filename, frame.f_lineno or 0) == own[:2])
    has_arguments = code.co_argcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    caller = Site(stack[stack.index(own) + 1 :]).own_frame if has_arguments else None
    return tuple(Place(*frame[:2]) for frame in (own, caller) if frame)


def _values(result: Any) -> Array | None:
    """A number, or a list or an array of not too many, as a flat array."""
    if isinstance(result, list) and (
        len(result) > _MOST_SUMMED or not all(type(one) in (int, float) for one in result)
    ):
        return None
    if isinstance(result, bool) or not isinstance(result, int | float | list | np.ndarray | np.number):
        return None
    array = np.asarray(result)
    is_real = array.dtype.kind in "iuf" or array.dtype.name == "bfloat16"
    return array.astype(np.float64).reshape(-1) if is_real and array.size <= _MOST_SUMMED else None


def _stack_hash(text: str = "") -> str:
    """A hash of the call stack that tells two calls on one line apart. It has no folders, as hosts' may differ."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if not is_hidden(frame.f_code.co_filename))
    places = [(os.path.basename(frame.f_code.co_filename), position_of(frame)) for frame in frames]
    return f"{zlib.crc32(ascii((places, text)).encode()):x}"
