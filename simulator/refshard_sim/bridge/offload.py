"""Torch's side of the `offload` area. It runs on every rank."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from refshard.dtypes import Array
from refshard.layout import Layout
from refshard_sim.bridge.convert import to_numpy, to_torch
from refshard_sim.bridge.dtensors import from_shards
from refshard_sim.bridge.private import private


def _locals(state: Mapping[str, Any]) -> list[torch.Tensor]:
    return [state["sharded"].to_local(), state["plain"]]


def _seen(state: Mapping[str, Any]) -> dict[str, Any]:
    """The values and devices of a state dict's tensors. Call this only once the device has finished."""
    tensors = _locals(state)
    return {"values": list(map(to_numpy, tensors)), "devices": [tensor.device.type for tensor in tensors]}


def round_trip(
    layout: Layout, shards: Mapping[int, Array], whole: Array, options: frozenset[str], device: str
) -> dict[str, Any]:
    """Offload a state dict; then copy it into a companion on the host, and from there over zeros on the device."""
    offload, create, copy = (
        private(f"_state_dict_utils:{name}")
        for name in ("_offload_state_dict_to_cpu", "_create_cpu_state_dict", "_copy_state_dict")
    )
    state = {"sharded": from_shards(shards, layout, device), "plain": to_torch(whole, device)}
    zeros = {rank: np.zeros_like(shard) for rank, shard in shards.items()}
    restored = {"sharded": from_shards(zeros, layout, device), "plain": torch.zeros_like(state["plain"])}
    host = create(state, pin_memory="pin_memory" in options, share_memory="share_memory" in options)
    copy(state, host, non_blocking="non_blocking" in options)
    copy(host, restored, non_blocking="non_blocking" in options)
    if device == "cuda":
        torch.cuda.synchronize()
    memory = [(tensor.is_pinned(), tensor.is_shared()) for tensor in _locals(host) if tensor.numel()]
    return {"offloaded": _seen(offload(state)), "companion": _seen(host), "restored": _seen(restored), "memory": memory}
