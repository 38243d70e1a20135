"""Making a run repeatable: the same seeds each time, and no dropout."""

import random
import warnings
from collections.abc import Callable
from typing import Any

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

_FIRST_SEED = 7_340_033
_DROPOUT_POSITION = 4
# Dropping a library takes its kernels away again.
_libraries: list[object] = []
rate_listeners: list[Callable[[float], None]] = []
"""Each is told the rate of every dropout that is turned off."""


def seed(rank: int) -> None:
    """Ranks differ, as they do under torchrun, so a script that forgets to seed them still shows it."""
    random.seed(_FIRST_SEED + rank)
    np.random.seed(_FIRST_SEED + rank)
    torch.manual_seed(_FIRST_SEED + rank)


def turn_dropout_off(*listeners: Callable[[float], None]) -> None:
    """In the dispatcher, which also serves the callers in C++ and TorchScript."""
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


def _path_rate_name(module: nn.Module) -> str | None:
    """Stochastic depth is dropout too, but draws its own mask."""
    names = ("drop_prob", "p") if type(module).__name__.endswith(("DropPath", "StochasticDepth")) else ()
    return next((name for name in names if isinstance(vars(module).get(name), float)), None)


def keep_every_path(module: nn.Module) -> float | None:
    """Turn stochastic depth off. Returns the rate that the module had."""
    if (name := _path_rate_name(module)) is None:
        return None
    rate: float = getattr(module, name)
    setattr(module, name, 0.0)
    return rate


def draws_its_own_masks(module: nn.Module) -> bool:
    """Through no dropout function of Python's. A path that is dropped for a whole batch has no mask."""
    is_by_sample = _path_rate_name(module) is not None and vars(module).get("mode") != "batch"
    return is_by_sample or isinstance(module, nn.RNNBase | torch.jit.ScriptModule)


def state_bytes(state: torch.Tensor) -> bytes:
    with unobserved():
        return bytes(state.numpy())


def generator_states(gpu: Any = "cuda") -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(gpu)] if torch.cuda.is_initialized() else [])]
    return [state_bytes(state) for state in states]


def generator_state() -> bytes:
    return b"".join(generator_states())
