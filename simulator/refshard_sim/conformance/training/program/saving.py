"""A save in mid-run, and its load."""

from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from refshard.cases.training import TrainingCase
from refshard_sim.conformance.training.program.trainer import Trainer


def options_for(case: TrainingCase) -> Any:
    if case.is_broadcast:
        return StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    return StateDictOptions(full_state_dict=case.save == "full", flatten_optimizer_state_dict=case.has_flat_state)


def state_of(trainer: Trainer) -> dict[str, Any]:
    state: dict[str, Any] = {"model": {}, "optimizer": {}}
    for model, optimizer in zip(trainer.models, trainer.optimizers):
        for merged, part in zip(state.values(), get_state_dict(model, optimizer, options=options_for(trainer.case))):
            merged.update(part)
    return state


def save(trainer: Trainer, path: str) -> None:
    case, state = trainer.case, state_of(trainer)
    if case.has_full_state:
        if dist.get_rank() == 0:
            torch.save(state, path)
        dist.barrier()
    elif case.save == "async":
        group = dist.new_group(backend="gloo") if case.device == "cuda" else None
        dcp.async_save(state, checkpoint_id=path, process_group=group).result()
    else:
        dcp.save(state, checkpoint_id=path)


def load(trainer: Trainer, path: str) -> None:
    case = trainer.case
    if case.has_full_state:
        has_file = case.save == "full" or dist.get_rank() == 0
        state = torch.load(path, "cpu") if has_file else {"model": {}, "optimizer": {}}
    else:
        state = state_of(trainer)
        dcp.load(state, checkpoint_id=path)
    options = options_for(case)
    options.strict = len(trainer.models) == 1
    for model, optimizer in zip(trainer.models, trainer.optimizers):
        weights, moments = dict(state["model"]), state["optimizer"]
        if case.save == "broadcast":
            set_model_state_dict(model, weights, options=options)
            set_optimizer_state_dict(model, optimizer, moments, options=options)
        else:
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options)
