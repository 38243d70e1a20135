"""Torch's private parts that recording a script's saves needs."""

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from refshard_sim.bridge.checkpoint_taps import SHARDED_TENSOR
from refshard_sim.bridge.patching import wrap
from refshard_sim.bridge.private import private

_SAVE = "checkpoint.state_dict_saver:_save_state_dict"


def on_distributed_save(saved: Callable[[str, bool], None]) -> None:
    """`saved(folder, is_whole)` runs on the rank that coordinated a save, in the thread that made it."""
    signature = inspect.signature(private(_SAVE))

    def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        group, is_alone = given.get("process_group"), given.get("no_dist") or not dist.is_initialized()
        if is_alone or dist.get_rank(group) == given.get("coordinator_rank", 0):
            is_whole = is_alone or dist.get_world_size(group) == 1 or given.get("use_collectives", True)
            saved(str(getattr(given["storage_writer"], "path", "")), is_whole)
        return result

    wrap(_SAVE, save)


def on_async_save(begin: Callable[[str, bool], None], begun: Callable[[Future[Any]], None]) -> None:
    """`begin(folder, is_in_this_process)` runs before the save is handed on."""

    def execute(is_in_this_process: bool, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        folder = kwargs.get("checkpoint_id") or getattr(kwargs.get("storage_writer"), "path", "")
        begin(str(folder), is_in_this_process)
        begun(future := original(*args, **kwargs))
        return future

    for kind in ("Thread", "Process"):
        executor = f"checkpoint._async_{kind.lower()}_executor:_{kind}BasedAsyncCheckpointExecutor.execute_save"
        wrap(executor, functools.partial(execute, kind == "Thread"))


def shards_of(tensor: Any) -> list[tuple[torch.Tensor, tuple[int, ...], tuple[int, ...]]]:
    """A `ShardedTensor`'s shards on this rank, with their offsets and its shape. Any other tensor has neither."""
    if not isinstance(tensor, SHARDED_TENSOR):
        return [(tensor, (), ())]
    return [
        (shard.tensor, tuple(shard.metadata.shard_offsets), tuple(tensor.size())) for shard in tensor.local_shards()
    ]
