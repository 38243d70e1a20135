"""Making a run repeatable: the same seeds each time, and no dropout."""

import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from refshard_sim.bridge.training import intercept

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_FIRST_SEED = 7_340_033
_DROPOUT_POSITION = 4
# Dropping a library takes its kernels away again.
_libraries: list[object] = []


def seed(rank: int) -> None:
    """Ranks differ, as they do under torchrun, so a script that forgets to seed them still shows it."""
    random.seed(_FIRST_SEED + rank)
    np.random.seed(_FIRST_SEED + rank)
    torch.manual_seed(_FIRST_SEED + rank)


def turn_dropout_off(note_rate: Callable[[float], None] = lambda rate: None) -> None:
    """In the dispatcher, which also serves the callers in C++ and TorchScript."""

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
        for name in _DROPOUTS:
            library.impl(name, keep_all, "CompositeImplicitAutograd")
            library.impl(f"{name}_", keep_all, "CompositeImplicitAutograd")
    # The stand-in for CUDA has a kernel of its own for this one.
    torch.dropout = torch._VF.dropout = keep_all
    intercept(F, "scaled_dot_product_attention", attend)


def keep_every_path(module: nn.Module) -> float | None:
    """Stochastic depth is dropout too, but draws its own mask. Returns the rate that such a module had."""
    for name in ("drop_prob", "p") if type(module).__name__.endswith(("DropPath", "StochasticDepth")) else ():
        if isinstance(rate := vars(module).get(name), float):
            setattr(module, name, 0.0)
            return rate
    return None


def generator_state() -> bytes:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return b"".join(state.numpy().tobytes() for state in states)
