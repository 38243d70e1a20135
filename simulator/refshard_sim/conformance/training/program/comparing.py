"""A reproducer's own check, which has no judge: the weights at the end, against those of one rank."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from refshard.cases.training import Plan, TrainingCase
from refshard_sim.conformance.training.program.saving import load, save
from refshard_sim.conformance.training.program.trainer import Trainer


def train(trainer: Trainer, steps: range) -> Trainer:
    for step in steps:
        trainer.compute_gradients(step)
        trainer.before_update(step)
        trainer.update()
        trainer.after_update(step)
    return trainer


def wrong_weights(
    case: TrainingCase, plans: list[Plan], dense: Plan, make_mesh: Callable[..., Any], folder: str
) -> Iterator[str]:
    expected = train(Trainer(case, dense, make_mesh), range(3)).models[0].state_dict()
    trainer = train(Trainer(case, plans[0], make_mesh), range(2 if case.save else 3))
    if case.save:
        save(trainer, f"{folder}/checkpoint")
        trainer = Trainer(case, plans[1], make_mesh, seed=1)
        load(trainer, f"{folder}/checkpoint")
        train(trainer, range(2, 3))
    tolerance = 1e-2 if case.precision in ("bfloat16", "autocast") else 1e-5
    for model in trainer.models:
        for name, weight in get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)).items():
            if not torch.allclose(weight.cpu(), expected[name], tolerance, tolerance):
                yield f"{name} is off by {(weight.cpu() - expected[name]).abs().max():.2g}"
