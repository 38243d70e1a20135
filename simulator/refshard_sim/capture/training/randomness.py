"""Making a run repeatable: the same seeds each time, and no dropout."""

import contextlib
import copy
import itertools
import random
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from refshard_sim.bridge.draws import (
    DROPOUTS,
    intercept_attention,
    intercept_dropout,
    run_scripts_as_written,
    unobserved,
)
from refshard_sim.bridge.training import EagerMode, children_of, out_of_sight

_FIRST_SEED = 7_340_033
_DROPOUT_POSITION = 4
_TRIALS = 32
# Dropping a library takes its kernels away again.
_libraries: list[object] = []
rate_listeners: list[Callable[[float], None]] = []
"""Each is told the rate of every dropout that is turned off."""


def seed(rank: int) -> None:
    """Seed each rank differently, as under torchrun, so that a script that forgets to seed them still shows it."""
    random.seed(_FIRST_SEED + rank)
    np.random.seed(_FIRST_SEED + rank)
    torch.manual_seed(_FIRST_SEED + rank)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Put the generators back afterwards. This is for the script's code, when we call it out of turn."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def turn_dropout_off(*listeners: Callable[[float], None]) -> None:
    """Turn dropout off in the dispatcher, which also serves the callers in C++ and TorchScript."""
    rate_listeners.extend(listeners)

    def note_rate(rate: float) -> None:
        for listener in rate_listeners:
            listener(rate)

    def keep_all(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
        note_rate(p if train else 0.0)
        return input

    def attend(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) > _DROPOUT_POSITION:
            note_rate(args[_DROPOUT_POSITION])
            return original(*args[:_DROPOUT_POSITION], 0.0, *args[_DROPOUT_POSITION + 1 :], **kwargs)
        note_rate(kwargs.get("dropout_p", 0.0))
        return original(*args, **kwargs | {"dropout_p": 0.0})

    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in DROPOUTS:
            library.impl(name, keep_all, "CompositeImplicitAutograd")
    # The stand-in for CUDA has a kernel of its own for this one.
    intercept_dropout("dropout", lambda _, *args, **kwargs: keep_all(*args, **kwargs))
    intercept_attention(attend)
    run_scripts_as_written()


class _PathDrop(NamedTuple):
    """How to turn off a module of stochastic depth, which is dropout too but draws its own mask."""

    attribute: str
    keeping_all: float
    """The value that turns it off: 0 for a rate of dropping, and 1 for one of keeping."""
    is_by_sample: bool


class _LocalOps(EagerMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "aten":
            raise NotImplementedError("A trial must not communicate.")
        with unobserved():
            return op(*args, **kwargs or {})


_path_drops: weakref.WeakKeyDictionary[nn.Module, _PathDrop | None] = weakref.WeakKeyDictionary()


def _path_drop(module: nn.Module) -> _PathDrop | None:
    """Recognise stochastic depth by trial: a bare module that drops whole samples, except at one value of a rate."""
    rates = [name for name, value in vars(module).items() if type(value) is float and 0 < value < 1]
    if not rates or children_of(module) or [*module.parameters(), *module.buffers()]:
        return None
    if type(module).__module__.startswith("torch."):
        return None
    if module not in _path_drops:
        _path_drops[module] = None
        with generators_kept(), out_of_sight(ops=False), torch.no_grad(), _LocalOps():
            for name, ndim in itertools.product(rates, (2, 3, 4)):
                with contextlib.suppress(Exception):  # It may be something else, or want other dims.
                    _path_drops[module] = _path_drops[module] or _tried(module, name, ndim)
    return _path_drops[module]


def _tried(module: nn.Module, attribute: str, ndim: int) -> _PathDrop | None:
    twin = copy.copy(module)

    def factors_at(rate: float) -> torch.Tensor:
        vars(twin).update({"training": True, attribute: rate})
        samples = torch.ones(8, *[2] * (ndim - 1), dtype=torch.float32, device="cpu")
        return torch.stack(
            [type(twin).forward(twin, samples.clone()).view_as(samples) for _ in range(_TRIALS)]
        ).flatten(2)

    factors = factors_at(0.5)
    is_dropped = factors[..., :1] == 0
    if not (
        is_dropped.any() and factors.max() >= 1 and torch.equal(factors, factors.max() * ~is_dropped.expand_as(factors))
    ):
        return None
    keeping_all = 0.0 if factors_at(0.1).count_nonzero() > factors_at(0.9).count_nonzero() else 1.0
    is_by_sample = bool((is_dropped != is_dropped[:, :1]).any())
    return _PathDrop(attribute, keeping_all, is_by_sample) if (factors_at(keeping_all) == 1).all() else None


def keep_every_path(module: nn.Module) -> float | None:
    """Turn stochastic depth off. Returns the rate that the module had."""
    if (drop := _path_drop(module)) is None:
        return None
    rate: float = abs(getattr(module, drop.attribute) - drop.keeping_all)
    setattr(module, drop.attribute, drop.keeping_all)
    return rate


def draws_its_own_masks(module: nn.Module) -> bool:
    """Whether the module draws masks without Python's dropout functions. Dropping a whole batch is no mask."""
    drop = _path_drop(module)
    return bool(drop and drop.is_by_sample) or isinstance(module, nn.RNNBase | torch.jit.ScriptModule)


def state_bytes(state: torch.Tensor) -> bytes:
    with unobserved():
        return bytes(state.numpy())


def generator_states(gpu: Any = "cuda") -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(gpu)] if torch.cuda.is_initialized() else [])]
    return [state_bytes(state) for state in states]


def generator_state() -> bytes:
    return b"".join(generator_states())
