"""Records that are written by hand, with no torch: a few parameters under plain gradient descent."""

import numpy as np

from refshard.training.records.schema import (
    FORMAT,
    VERSION,
    Declared,
    Header,
    ModuleCall,
    OptimizerState,
    RecordedStep,
    Update,
)
from refshard.training.records.writer import RankWriter

RATE = 0.1
SAMPLES = np.arange(6).reshape(2, 3)


def drawn(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def write_record(folder, ranks, steps=2, groups=None, update=None, declared=None, origin=None, state=None):
    """`ranks` has, for each rank, each parameter's starting value and its gradient, by name.

    A gradient may be a list, with one for each step. `declared` is one dict for all ranks, or a list with one for each.
    `state` makes the optimizer's state from a gradient.
    """
    for rank, tensors in enumerate(ranks):
        writer = RankWriter(folder, rank)
        values = {name: start for name, (start, _) in tensors.items()}
        origins = dict.fromkeys(values, origin) if origin else {}
        writer.write_step(0, RecordedStep({name: writer.store(each) for name, each in values.items()}, origins=origins))
        said = declared[rank] if isinstance(declared, list) else declared or {}
        kinds = {name: said.get(name, Declared("parameter")) for name in tensors}
        writer.write_header(Header(FORMAT, VERSION, rank, len(ranks), "2.13.0", False, kinds, steps))
        for number in range(1, steps + 1):
            writer.step = number
            step = RecordedStep(
                groups={name: own for name, every in (groups or {}).items() for own in every if rank in own}
            )
            step.calls.append(ModuleCall("", {"x": writer.store(SAMPLES)}))
            for name, (_, given) in tensors.items():
                gradient = given[number - 1] if isinstance(given, list) else given
                step.updates[name] = Update(None, {"lr": str(RATE)}, (writer.store(gradient),))
                if state:
                    step.states[name] = OptimizerState({"momentum": (writer.store(state(gradient)),)}, {})
                change = update(rank, gradient) if update else RATE * gradient
                values[name] = (values[name] - change).astype(values[name].dtype)
                step.values[name] = writer.store(values[name])
            writer.write_step(number, step)
    return folder
