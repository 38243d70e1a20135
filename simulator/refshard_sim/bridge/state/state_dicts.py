"""Torch's side of the `state-dict` area."""

import contextlib
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from refshard_sim.bridge.private import private
from refshard_sim.bridge.state.tensors import attempt, build, describe, describe_plain


def gather(call: SimpleNamespace) -> dict[str, Any]:
    run, state = private("_state_dict_utils:_gather_state_dict"), build(call.state)
    options = {"cpu_offload": "cpu_offload" in call.options, "type_check": "no_type_check" not in call.options}
    return {"result": describe(run(state, ranks_only=call.ranks_only, **options)), "input": describe(state)}


def offload(call: SimpleNamespace) -> dict[str, Any]:
    run, state = private("_state_dict_utils:_offload_state_dict_to_cpu"), build(call.state)
    return {"result": describe(run(state, ranks_only=call.ranks_only, type_check="no_type_check" not in call.options))}


def copy(call: SimpleNamespace) -> dict[str, Any]:
    state, companion = build(call.state), build(call.other)
    result = private("_state_dict_utils:_copy_state_dict")(
        state, companion, type_check="no_type_check" not in call.options
    )
    return {"result": describe(result), "second argument": describe(companion), "input": describe(state)}


def create(call: SimpleNamespace) -> dict[str, Any]:
    """Pinning needs an accelerator, so torch's requests to pin are recorded and not carried out."""
    pinned: set[int] = set()

    def pin(address: int, *_: object) -> int:
        pinned.add(address)
        return 0

    def memory(tensor: Any) -> str:
        flags = (" pinned" if tensor.numel() > 0 and tensor.data_ptr() in pinned else "") + (
            " shared" if tensor.is_shared() else ""
        )
        return describe_plain(tensor).partition("] ")[0] + f"] {tensor.device}{flags}"

    runtime = mock.Mock(cudaHostRegister=pin, cudaHostUnregister=lambda _: 0)
    run, options = private("_state_dict_utils:_create_cpu_state_dict"), call.options
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("torch.cuda.cudart", lambda: runtime))
        stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", lambda self: pin(self.data_ptr()) or self))
        return {"memory": describe(run(build(call.state), "pin_memory" in options, "share_memory" in options), memory)}


def similar(call: SimpleNamespace) -> dict[str, Any]:
    other = build(call.other)
    answer = private("_state_dict_utils:_check_state_dict_similarity")(build(call.state), other)
    return {"answer": answer, "second argument": describe(other)}


def broadcast(call: SimpleNamespace) -> dict[str, Any]:
    full, local = build(call.state) if torch.distributed.get_rank() == 0 else {}, build(call.other)
    options = {name: name in call.options for name in ("strict", "cpu_offload")}
    private("_state_dict_utils:_broadcast_state_dict")(full, local, torch.device("cpu"), **options)
    return {"result": describe(local)}


def distribute(call: SimpleNamespace) -> dict[str, Any]:
    local = build(call.other)
    private("_state_dict_utils:_distribute_state_dict")(build(call.state), local, torch.device("cpu"))
    return {"result": describe(local)}


def flatten(call: SimpleNamespace) -> dict[str, Any]:
    utilities, checkpoint = private("_state_dict_utils"), private("checkpoint._nested_dict")
    state = build(call.state)

    def both_ways(there: Any, back: Any) -> Any:
        flat, paths = there(state)
        return describe(flat), paths, describe(back(flat, paths))

    visited: list[Any] = []
    utilities._traverse_state_dict(state, lambda path, _: visited.append(path))
    return {
        "visited": visited,
        "flattened": attempt(lambda: both_ways(utilities._flatten_state_dict, utilities._unflatten_state_dict)),
        "flattened to save": attempt(lambda: both_ways(checkpoint.flatten_state_dict, checkpoint.unflatten_state_dict)),
    }
