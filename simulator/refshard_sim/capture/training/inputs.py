"""What enters a step from outside the model: random numbers, and the batches that a script cuts from its own data.

Between modules, memory is *data* for as long as nothing of the model's has gone into it. A tensor that is drawn or
picked there is recorded once it meets the model, and a run that follows another takes that one's instead.

    x = X[rows] ─▶ x / 255 ─▶ model ─▶ out - y ◀─ y = Y[rows]
    picked         data       x meets  y meets    picked
"""

import functools
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from refshard.dtypes import Array
from refshard.training.records.schema import NO_GRAD, START, Divisor, Given, Input, InputKind, Occasion, Place
from refshard.training.replaying import InputReplay, Replayed
from refshard_sim.bridge.convert import to_torch
from refshard_sim.bridge.op_facts import leaves
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.snapshots import ASYNC_TENSOR, DTYPE_NAMES, checksum
from refshard_sim.bridge.training import EagerMode, copy_out, is_in_backward, keep_mode, local_of, out_of_sight
from refshard_sim.capture.training.choices import CHOOSERS, Choices
from refshard_sim.capture.training.journal import Journal
from refshard_sim.capture.training.modules import script_frame
from refshard_sim.capture.training.nests import tensors_in
from refshard_sim.capture.training.optimizers import is_custom
from refshard_sim.capture.training.weights import tensors_of
from refshard_sim.ranks.sites import position_of

MAX_INPUT_BYTES = 2**26
MAX_STEP_BYTES = 2**28
MAX_AT_A_SITE = 1024
"""The most inputs that one site records in one step."""
_SMALL_BYTES = 2**20
_MOST_COPIED_BYTES = 2**30
"""The most that one step copies of tensors that may yet meet the model."""
_MOST_SOURCES = 64
_PICKS = "slice select index index_select gather take view _unsafe_view stack cat split split_with_sizes unbind"
_FILLS = "ones zeros full new_ones new_zeros new_full"
_KINDS = dict.fromkeys(_PICKS.split(), InputKind.PICKED) | dict.fromkeys(_FILLS.split(), InputKind.FILLED)
_KINDS["lift_fresh"] = InputKind.IMPORTED
_SCALINGS = {"div": 1, "div_": 1, "_foreach_div_": 1, "mul": -1, "mul_": -1, "_foreach_mul_": -1}
_DRAW_ONLY_DROPOUT = ("attention", "dropout", "rnn", "lstm")
_UNREPLAYED = "unreplayed"
_NUMBER_DRAWS = {np.random: "beta normal rand randn random uniform", random: "betavariate gauss random uniform"}
_MAKES_SEEDS = torch.utils.data.__path__[0]


@dataclass(eq=False)
class _WaitingInput:
    """An input that has yet to meet the model."""

    occasion: Occasion
    values: Array | None
    given: str
    chances: Array | None = None


_Sources: TypeAlias = tuple[_WaitingInput, ...]


class Inputs(EagerMode):
    """The dispatch mode that follows data. `is_between_modules` is false in a module, a loader or an optimizer."""

    def __init__(self, journal: Journal, is_between_modules: Callable[[], bool]) -> None:
        super().__init__()
        self._journal, self._is_between_modules = journal, is_between_modules
        following = journal.recording.following
        self._feed = following.feed if following else None
        self._replay = InputReplay(following.matching, self._feed) if following else None
        self._data: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """For each storage that is data, the sources of each view of it."""
        self._counts: Counter[object] = Counter()
        self._redrawn: dict[int | None, Replayed | None] = {}
        self._latest_sampled: dict[str, tuple[object, Occasion]] = {}
        self.is_paused = self._has_optimizer = False
        self._thread, self.draws = threading.get_ident(), 0

    def install(self) -> None:
        self._choices = Choices(self._journal)
        intercept(Optimizer, "__init__", self._new_optimizer)
        for library, names in _NUMBER_DRAWS.items():
            for name in names.split():
                intercept(library, name, self._drawn_number)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(lambda *_: keep_mode(self, True, on_top=True))
        keep_mode(self, True)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Leave the mode for the step of a torch optimizer, which draws nothing and makes many small ops."""
        keep_mode(self, is_custom(optimizer) or any(map(callable, (*args[1:], *kwargs.values()))))

    def is_data(self, tensor: torch.Tensor) -> bool:
        return _is_plain(tensor) and tensor.untyped_storage() in self._data

    def add_data(self, value: Any) -> None:
        for _, tensor in tensors_in(value):
            self._mark(tensor, ())

    def add_weights(self, tensors: Iterable[torch.Tensor]) -> None:
        with out_of_sight():
            for local in filter(_is_plain, map(local_of, tensors)):
                self._data.pop(local.untyped_storage(), None)

    def meet_model(self, value: Any) -> None:
        with out_of_sight():
            self._record(self._sources(tensor for _, tensor in tensors_in(value)))

    def _new_optimizer(self, original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._has_optimizer = True
        self.add_weights(tensor for _, tensor in tensors_of(optimizer))

    def _drawn_number(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record or replay one float from numpy or Python, such as a mixup's weight. Arrays are seen entering torch."""
        number, journal = original(*args, **kwargs), self._journal
        is_script = threading.get_ident() == self._thread and not (self.is_paused or journal.is_guarded)
        is_training = self._has_optimizer and journal.is_recording and not is_in_backward()
        if type(number) is not float or not (is_script and is_training):
            return number
        with journal.guard():
            occasion = self._occasion(
                original, InputKind.DRAWN, repr([value for value in args if type(value) in (int, float)])
            )
            replayed = self._replayed(occasion, (), can_grow=False)
            values = replayed.values if replayed else np.array(number)
            if occasion.index < MAX_AT_A_SITE:
                self._record((_WaitingInput(occasion, values, replayed.given if replayed else Given.OWN),))
        return float(values)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types or ASYNC_TENSOR in types:
            return NotImplemented
        kwargs, (name, kind, writes) = kwargs or {}, _facts_of(op)
        is_outside = self._is_between_modules() and not is_in_backward()
        is_of_note = is_outside or writes or kind not in ("", InputKind.PICKED, InputKind.FILLED) or op in CHOOSERS
        if not is_of_note or self.is_paused or self._journal.is_guarded or not self._journal.is_recording:
            return op(*args, **kwargs)
        if op in CHOOSERS and not is_outside and _is_plain(args[0]):
            return self._choices.choose(op, args, kwargs)
        if kind == _UNREPLAYED or not name:
            self._journal.step.is_feed_guessed |= bool(kind) and not self._is_early
            return op(*args, **kwargs)
        with out_of_sight(ops=False):
            tensors = [value for value in leaves([*args, *kwargs.values()]) if isinstance(value, torch.Tensor)]
            is_data = kind == InputKind.IMPORTED or ("recv" not in name and all(map(self.is_data, tensors)))
            sources = self._sources(tensors) if is_outside else ()
            if not is_data and not (writes and self._is_early):
                self._record(sources)
            if is_outside and name in _SCALINGS:
                args = self._scaled(name, args)
        own: _Sources
        is_training = torch.is_grad_enabled() or self._choices.is_in_training_call
        if name == "multinomial" and not (is_data or writes or is_training) and _is_plain(args[0]):
            result, own = self._sampled(op, args, kwargs), ()
        elif kind in InputKind.DRAWS:
            result, own = self._drawn(kind, op, args, kwargs, is_outside and is_data)
        elif kind and is_data and not is_in_backward():
            result = self._picked(kind, op, args, kwargs, sources)
            if not is_outside:
                self.meet_model(result)
            return result
        else:
            result, own = op(*args, **kwargs), ()
        with out_of_sight(ops=False):
            written = list(leaves(args[0] if args else kwargs.get("out"))) if writes else []
            for tensor in filter(_is_plain, [*written, *leaves(result)]):
                if is_data and is_outside:
                    self._mark(tensor, sources + own)
                elif not is_data and any(tensor is target for target in written):
                    self._data.pop(tensor.untyped_storage(), None)
        return result

    @property
    def _is_early(self) -> bool:
        journal = self._journal
        return journal.number == START + 1 and not (journal.step.calls or journal.stepped)

    def _drawn(self, kind: str, op: Any, args: Any, kwargs: Any, is_data: bool) -> tuple[Any, _Sources]:
        result, writes = op(*args, **kwargs), op._schema.is_mutable
        with self._journal.guard(), out_of_sight():
            is_weight = writes and self._is_early and isinstance(result, torch.Tensor) and result.nbytes > _SMALL_BYTES
            if not _is_plain(result) or is_weight or _is_loaders_seed():
                return result, ()
            self.draws += 1
            own = checksum(result)
            if is_in_backward() and own in self._redrawn:  # A recomputation, from the same state of the generator.
                replayed = self._redrawn[own]
                return _replaced(result, replayed.values, writes) if replayed else result, ()
            numbers = [value for value in (*args, *kwargs.values()) if type(value) in (int, float)]
            occasion = self._occasion(op, kind, "" if kind == InputKind.PERMUTED else repr(numbers))
            replayed = self._replayed(occasion, tuple(result.shape), can_grow=not writes)
            self._redrawn[own] = replayed
            result = _replaced(result, replayed.values, writes) if replayed else result
            sources = self._source(occasion, result, replayed)
            if not (is_data and self._is_early):
                self._record(sources)
        return result, sources

    def _sampled(self, op: Any, args: Any, kwargs: Any) -> Any:
        result, journal = op(*args, **kwargs), self._journal
        with journal.guard(), out_of_sight():
            self.draws += 1
            occasion = self._occasion(op, InputKind.SAMPLED)
            stretch = len(journal.step.calls), journal.data.fetches
            latest_stretch, latest = self._latest_sampled.get(occasion.site, (None, None))
            if latest and latest.after == occasion.after and latest_stretch == stretch:
                occasion = replace(occasion, rollout=latest.rollout, position=latest.position + 1)
            elif latest and latest.after == occasion.after:
                occasion = replace(occasion, rollout=latest.rollout + 1)
            self._latest_sampled[occasion.site] = stretch, occasion
            if replayed := self._replay and self._replay.tokens_for(occasion, copy_out(result)[0]):
                _replaced(result, replayed.values, in_place=True)
            chances = args[0].gather(-1, result).double() / args[0].sum(-1, keepdim=True, dtype=torch.float64)
            given = replayed.given if replayed else Given.OWN
            self._record((_WaitingInput(occasion, copy_out(result)[0], given, copy_out(chances)[0]),))
        return result

    def _picked(self, kind: str, op: Any, args: Any, kwargs: Any, sources: _Sources) -> Any:
        """Record or replay data that an op cuts out. If the op fails on a fed batch, the ranks' result stands in."""
        with out_of_sight():
            occasion = self._occasion(op, kind)
        try:
            result = op(*args, **kwargs)
        except RuntimeError:
            result = next(leaves(args), None)  # It lends its dtype and its device.
            if not (_is_plain(result) and self._replayed(occasion, None)):
                raise
        with self._journal.guard(), out_of_sight():
            if isinstance(result, torch.Tensor):
                return self._taken(occasion, result, sources)
            items = enumerate(result[:MAX_AT_A_SITE])
            taken = [self._taken(occasion.of_item(at), item, sources) for at, item in items]
            return type(result)([*taken, *result[MAX_AT_A_SITE:]])

    def _taken(self, occasion: Occasion, tensor: torch.Tensor, sources: _Sources) -> torch.Tensor:
        if _is_plain(tensor) and tensor.ndim and occasion.index < MAX_AT_A_SITE:
            replayed = self._replayed(occasion, tuple(tensor.shape))
            tensor = _replaced(tensor, replayed.values, in_place=False) if replayed else tensor
            sources += self._source(occasion, tensor, replayed)
        self._mark(tensor, sources)
        return tensor

    def _replayed(self, occasion: Occasion, shape: tuple[int, ...] | None, can_grow: bool = True) -> Replayed | None:
        return self._replay.values_for(occasion, shape, can_grow) if self._replay else None

    def _scaled(self, name: str, args: Any) -> Any:
        """Note what a loss or a gradient is divided by.

        If that counts the script's own batch, grow it with the feed.
        """
        if len(args) < 2 or self._is_early or all(map(self.is_data, leaves(args[0]))):
            return args
        is_number = type(args[1]) in (int, float) or (self.is_data(args[1]) and args[1].numel() == 1)
        with out_of_sight():
            number = abs(args[1] if type(args[1]) in (int, float) else args[1].item()) if is_number else 0
            site, place = _site(name)
            if number and (number >= 1 if _SCALINGS[name] > 0 else number < 1):
                self._journal.step.divisors.setdefault(site, Divisor(place, f"{number ** _SCALINGS[name]:.6g}"))
            if self._feed and site in self._feed.counts:
                growth = self._feed.growth
                if getattr(args[0], "grad_fn", None):  # Autograd has noted the script's own number by now.
                    args[0].register_hook(lambda gradient: gradient / growth)
                return args[0], args[1] * growth ** _SCALINGS[name], *args[2:]
        return args

    def _occasion(self, op: Any, kind: str, settings: str = "") -> Occasion:
        (site, place), after = _site(op.__name__), self._journal.last_update
        site += "" if torch.is_grad_enabled() else NO_GRAD
        if not self._counts[after]:
            self._redrawn.clear()
        self._counts.update([after, site, (site, after)])
        index, total = self._counts[site, after] - 1, self._counts[site] - 1
        return Occasion(kind, site, place, settings, after, index, total, self._is_early)

    def _source(self, occasion: Occasion, tensor: torch.Tensor, replayed: Replayed | None) -> _Sources:
        has_room = self._counts["copied", occasion.after] < _MOST_COPIED_BYTES
        is_kept = has_room and tensor.nbytes <= MAX_INPUT_BYTES and occasion.index < MAX_AT_A_SITE
        self._counts["copied", occasion.after] += tensor.nbytes if is_kept else 0
        if not is_kept and occasion.is_drawn and not occasion.is_early:
            self._journal.step.is_feed_guessed = True
        given = replayed.given if replayed else Given.OWN
        return (_WaitingInput(occasion, copy_out(tensor)[0], given),) if is_kept else ()

    def _record(self, sources: _Sources) -> None:
        journal = self._journal
        for source in sources:
            if source.values is not None and self._counts["bytes", journal.number] < MAX_STEP_BYTES:
                self._counts["bytes", journal.number] += source.values.nbytes
                chances = None if source.chances is None else journal.writer.store(source.chances)
                stored = journal.writer.store(source.values)
                journal.step.inputs.append(Input(source.occasion, stored, source.given, chances))
            elif source.values is not None:
                journal.step.is_feed_guessed = True
            source.values = None

    def _mark(self, tensor: torch.Tensor, sources: _Sources) -> None:
        if _is_plain(tensor):
            views = self._data.setdefault(tensor.untyped_storage(), {})
            if waiting := tuple(dict.fromkeys(source for source in sources if source.values is not None)):
                views[_view_of(tensor)] = waiting[-_MOST_SOURCES:]
            if len(views) > 2 * MAX_AT_A_SITE:
                del views[next(iter(views))]

    def _sources(self, tensors: Iterable[torch.Tensor]) -> _Sources:
        views = ((self._data[tensor.untyped_storage()], tensor) for tensor in tensors if self.is_data(tensor))
        return tuple(source for known, tensor in views for source in known.get(_view_of(tensor), ()))


@functools.cache
def _facts_of(op: Any) -> tuple[str, str, bool]:
    """Its name, the kind of input that it makes, and whether it writes to its first argument."""
    if not hasattr(op, "_schema"):
        return "", _UNREPLAYED if "rng" in op.__name__ else "", False  # DTensor draws through a higher-order op.
    name = op.__name__.partition(".")[0]
    writes = op._schema.is_mutable or op.namespace == "c10d"
    if torch.Tag.nondeterministic_seeded in op.tags and not any(word in name for word in _DRAW_ONLY_DROPOUT):
        return (
            name,
            _UNREPLAYED if "rrelu" in name else InputKind.PERMUTED if name == "randperm" else InputKind.DRAWN,
            writes,
        )
    return name, "" if writes else _KINDS.get(name, ""), writes


def _site(op_name: str) -> tuple[str, Place | None]:
    frame = script_frame()
    place = frame and Place(frame.f_code.co_filename, frame.f_lineno)
    return f"{op_name} {frame.f_code.co_filename}:{position_of(frame)}" if frame else op_name, place


def _is_loaders_seed() -> bool:
    frame, script = sys._getframe().f_back, script_frame()
    while frame is not None and frame is not script and not frame.f_code.co_filename.startswith(_MAKES_SEEDS):
        frame = frame.f_back
    return frame is not script


def _replaced(tensor: torch.Tensor, values: Array, in_place: bool) -> torch.Tensor:
    return (tensor if in_place else tensor.new_empty(values.shape)).copy_(to_torch(values))


def _is_plain(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return False
    return not (value.is_meta or value.is_nested) and value.dtype in DTYPE_NAMES


def _view_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()
