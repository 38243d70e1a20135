"""Area `offload`: state dicts between a GPU and the host, through pinned and shared memory, blocking or not."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

from refshard import state_dict, strategies
from refshard.arrays import DistArray
from refshard.defects import Failure
from refshard.dtypes import Array
from refshard.layout import Layout
from refshard.layout.meaning import shard_of
from refshard.releases import Release
from refshard.sharded.placed import array_traits
from refshard_sim.conformance import scripts
from refshard_sim.conformance.area import Area
from refshard_sim.conformance.check import Check, Side
from refshard_sim.conformance.classes import layout_classes
from refshard_sim.conformance.values import distinct_values

_OPTIONS = ("pin_memory", "share_memory", "non_blocking")


@dataclass(frozen=True)
class OffloadCase:
    """A state dict of one DTensor, and of the same values as a plain tensor."""

    layout: Layout
    dtype: str
    options: tuple[str, ...]
    device: str

    @property
    def whole(self) -> Array:
        return distinct_values(self.layout.shape, self.dtype)

    @property
    def shards(self) -> dict[int, Array]:
        whole = self.whole
        return {rank: shard_of(whole, self.layout, rank) for rank in self.layout.mesh.members}


@st.composite
def _cases(draw: st.DrawFn, world_size: int, device: str) -> OffloadCase:
    mesh = draw(strategies.meshes(world_size, permuted=False, subsets=False, flattened=False))
    shape = draw(strategies.shapes(min_dims=1))
    layout = draw(strategies.layouts(shape, mesh, partial=False, strided=False, ordered=False))
    possible = [option for option in _OPTIONS if device == "cuda" or option != "pin_memory"]
    options = tuple(option for option in possible if strategies.one_in(draw, 2))
    return OffloadCase(layout, draw(strategies.dtypes()), options, device)


def _modelled_companion(case: OffloadCase, release: Release) -> list[list[Array]]:
    """Each rank's two arrays, once the model has copied the state dict to the host."""
    state = {"sharded": DistArray(case.layout, case.shards), "plain": case.whole}
    memory = "pin_memory" in case.options, "share_memory" in case.options
    host = state_dict.create_cpu_state_dict(state, *memory, torch=release.name)
    host = state_dict.copy_state_dict(state, host, non_blocking="non_blocking" in case.options)
    return [[host["sharded"].local(rank), host["plain"]] for rank in case.layout.mesh.members]


def _memory(arrays: list[Array]) -> list[tuple[bool, bool]]:
    """Whether each array is pinned, and whether it is shared. Empty ones have no memory, and are left out."""
    return [(array_traits(array).pin_memory, array_traits(array).share_memory) for array in arrays if array.size]


def _hold(check: Check, side: Side, what: str, case: OffloadCase, by_rank: list[list[Array]]) -> None:
    expected = list(case.shards.values()), [case.whole] * len(by_rank)
    for name, wanted, found in zip(("shard", "plain tensor"), expected, zip(*by_rank)):
        check.compare(side, Failure.WRONG_DATA, f"{side}'s {what} {name}", wanted, list(map(np.asarray, found)))


class OffloadArea(Area[OffloadCase]):
    name = "offload"
    classes = ("uneven", "empty", "nested", *_OPTIONS)

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[OffloadCase]:
        return _cases(world_size, device)

    def world_size(self, case: OffloadCase) -> int:
        return case.layout.mesh.world_size

    def classify(self, case: OffloadCase) -> set[str]:
        return layout_classes(case.layout) & set(self.classes) | set(case.options)

    def check(self, case: OffloadCase, check: Check) -> None:
        if case.device != "cuda":
            check.unchecked.add("pinned memory, and copies between devices, which need a GPU")
        ours = _modelled_companion(case, check.release)
        _hold(check, Side.MODEL, "companion", case, ours)
        arguments: Any = case.layout, case.shards, case.whole, frozenset(case.options), case.device
        seen = check.on_ranks("bridge.offload:round_trip", *arguments)
        if seen is None:
            return
        for what, device in {"offloaded": "cpu", "companion": "cpu", "restored": case.device}.items():
            _hold(check, Side.TORCH, what, case, [answer[what]["values"] for answer in seen])
            devices = [answer[what]["devices"] for answer in seen]
            check.compare(Side.TORCH, Failure.WRONG_METADATA, f"{what} devices", [[device] * 2] * len(seen), devices)
        memory = list(map(_memory, ours)), [answer["memory"] for answer in seen]
        check.compare(Side.BEHAVIOUR, Failure.WRONG_METADATA, "the companion's memory as (pinned, shared)", *memory)

    def script(self, case: OffloadCase, release: Release) -> str:
        pin, share, non_blocking = (option in case.options for option in _OPTIONS)
        shards, memory = list(case.shards.values()), list(map(_memory, _modelled_companion(case, release)))
        body = [
            *(["torch.cuda.set_device(rank % torch.cuda.device_count())"] if case.device == "cuda" else []),
            *scripts.mesh_lines(case.layout.mesh, device=case.device),
            *scripts.dtensor_lines("x", case.shards, case.layout),
            f'state = {{"sharded": x, "plain": {scripts.tensor_code(case.whole)}.to({case.device!r})}}',
            f"host = utils._create_cpu_state_dict(state, pin_memory={pin}, share_memory={share})",
            "restored = {name: torch.zeros_like(tensor) for name, tensor in state.items()}",
            f"utils._copy_state_dict(state, host, non_blocking={non_blocking})",
            f"utils._copy_state_dict(host, restored, non_blocking={non_blocking})",
            *(["torch.cuda.synchronize()"] if case.device == "cuda" else []),
            "for result in (utils._offload_state_dict_to_cpu(state), host, restored):",
            "    " + scripts.expect_shard_line('result["sharded"].to_local()', shards),
            '    expect("plain", state["plain"].tolist(), result["plain"].tolist())',
            'held = [each for each in (host["sharded"].to_local(), host["plain"]) if each.numel()]',
            f'expect("pinned, shared", {memory}[rank], [(each.is_pinned(), each.is_shared()) for each in held])',
        ]
        return scripts.script(len(shards), body, ["from torch.distributed import _state_dict_utils as utils"])


AREA = OffloadArea()
