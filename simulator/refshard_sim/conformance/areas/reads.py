"""Area `reads`: a real save on one mesh and a load on another, read for read."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from hypothesis import strategies as st

from refshard import strategies
from refshard.cases.layouts import Box, ReadsCase
from refshard.defects import Failure
from refshard.defects.dtensor.strided_shards import has_wrong_strided_boxes
from refshard.defects.symptom import Observation, Replay
from refshard.dtypes import Array
from refshard.layout import Layout
from refshard.layout.meaning import shard_of
from refshard.layout.overlap import box_slices
from refshard.layout.shard_order import strided_differs_from_order
from refshard.reads import ChunkStorageMetadata, ReadItem, ReadPlan, create_read_items_for_chunk_list, plan_reads
from refshard.releases import Release
from refshard_sim.conformance import scripts
from refshard_sim.conformance.area import Area
from refshard_sim.conformance.check import Check, Side
from refshard_sim.conformance.classes import layout_classes
from refshard_sim.conformance.replay.boxes import replay_load, replay_save
from refshard_sim.conformance.values import distinct_values, hold_to_meaning

_READS = "reads as (saved chunk, wanted chunk, storage offsets, dest offsets, lengths)"


def _loose_chunks(seed: int, ndim: int) -> tuple[tuple[Box, ...], tuple[Box, ...]]:
    """Boxes that overlap, repeat and are empty as they please. Seed 0, which cases shrink to, gives none."""
    rng = np.random.default_rng(seed)
    saved, wanted = (rng.integers(0, 5, (rng.integers(7) * bool(seed), 2, ndim)).tolist() for _ in range(2))
    return tuple((tuple(at), tuple(size)) for at, size in saved), tuple((tuple(at), tuple(size)) for at, size in wanted)


@st.composite
def _cases(draw: st.DrawFn, world_size: int) -> ReadsCase:
    shape, meshes = draw(strategies.shapes()), strategies.meshes(world_size, flattened=False)
    saved, wanted = (draw(strategies.layouts(shape, draw(meshes), partial=False)) for _ in range(2))
    # Into a wide range Hypothesis mixes constants from whatever is imported, so one run's seed would not repeat it.
    seed = sum(draw(st.integers(0, 63)) << shift for shift in (0, 6, 12))
    return ReadsCase(saved, wanted, draw(strategies.dtypes()), _loose_chunks(seed, len(shape)))


def _shards(array: Array, layout: Layout) -> dict[int, Array]:
    return {rank: shard_of(array, layout, rank) for rank in layout.mesh.members}


def _plain(reads: Iterable[ReadItem]) -> list[tuple[Any, ...]]:
    return [(r.storage_index.index, r.dest_index.index, r.storage_offsets, r.dest_offsets, r.lengths) for r in reads]


def _listed_reads(case: ReadsCase, release: Release) -> list[tuple[Any, ...]]:
    saved, wanted = ([ChunkStorageMetadata(*box) for box in boxes] for boxes in case.chunk_lists)
    return _plain(create_read_items_for_chunk_list("w", saved, wanted, torch=release))


def _times_written(reads: list[tuple[Any, ...]], shape: tuple[int, ...]) -> Array:
    times = np.zeros(shape, np.int64)
    for *_, dest_offsets, lengths in reads:
        times[box_slices(dest_offsets, lengths)] += 1
    return times


def _replay(case: ReadsCase, shards: dict[int, Array], release: Release) -> Replay:
    whole, ranks = replay_save(shards, case.saved, release), range(case.wanted.mesh.world_size)
    blanks = [shard_of(np.zeros_like(whole), case.wanted, rank) for rank in ranks]
    return Replay([replay_load(whole, blanks[rank], case.saved, case.wanted, rank, release) for rank in ranks])


class ReadsArea(Area[ReadsCase]):
    name = "reads"
    classes = ("uneven", "empty", "nested", "strided", "ordered", "permuted", "subset")

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[ReadsCase]:
        return _cases(world_size)

    def world_size(self, case: ReadsCase) -> int:
        return case.saved.mesh.world_size

    def classify(self, case: ReadsCase) -> set[str]:
        return layout_classes(case.saved, case.wanted)

    def check(self, case: ReadsCase, check: Check) -> None:
        array = distinct_values(case.saved.shape, case.dtype)
        shards, plan = _shards(array, case.saved), plan_reads(case.saved, case.wanted, torch=check.release.name)
        reads = [_plain(plan.for_rank(rank)) for rank in range(check.world_size)]
        hold_to_meaning(check, Side.MODEL, plan.apply(shards), case.wanted, array, reduced=False)
        written = [_times_written(read, case.wanted.local_shape(rank)) for rank, read in enumerate(reads)]
        check.compare(
            Side.MODEL, Failure.WRONG_PLAN, "times each element is written", list(map(np.ones_like, written)), written
        )
        blanks = _shards(np.zeros_like(array), case.wanted)
        with check.shared_folder() as folder:
            seen = check.on_ranks("bridge.resharding:save_and_load", case, shards, blanks, folder, check.device)
        if seen is None:
            return
        check.compare(
            Side.BEHAVIOUR,
            Failure.WRONG_PLAN,
            f"chunk lists' {_READS}",
            [_listed_reads(case, check.release)],
            [seen[0]["listed_reads"]],
        )
        replay = _replay(case, shards, check.release) if check.defects else Replay()
        with check.observing(Observation(case, replay=replay)):
            is_right = hold_to_meaning(
                check, Side.TORCH, [answer["shard"] for answer in seen], case.wanted, array, reduced=False
            )
        if is_right:
            self._compare_plans(plan, reads, seen, check)

    def _compare_plans(self, plan: ReadPlan, reads: list[Any], seen: list[Any], check: Check) -> None:
        layouts = plan.saved, plan.wanted
        miscounted = check.release.strided_is_shard and any(map(has_wrong_strided_boxes, layouts))
        misread = any(not layout.has_default_order and strided_differs_from_order(layout) for layout in layouts)
        if miscounted or misread or not all(layout.is_box.all() for layout in layouts):
            check.unchecked.add("read items, where torch's boxes are wrong but happened to give the right shards")
            return
        boxes = plan.saved_offsets[plan.writers].tolist(), plan.saved.local_shapes[plan.writers].tolist()
        chunks = [(tuple(offsets), tuple(sizes)) for offsets, sizes in zip(*boxes)]
        check.compare(Side.BEHAVIOUR, Failure.WRONG_METADATA, "the saved chunks", [chunks], [seen[0]["chunks"]])
        check.compare(Side.BEHAVIOUR, Failure.WRONG_PLAN, _READS, reads, [answer["reads"] for answer in seen])

    def script(self, case: ReadsCase, release: Release) -> str:
        array, ranks = distinct_values(case.saved.shape, case.dtype), range(self.world_size(case))
        body = [
            *scripts.mesh_lines(case.saved.mesh, "old_mesh"),
            *scripts.mesh_lines(case.wanted.mesh, "new_mesh"),
            *scripts.dtensor_lines("saved", _shards(array, case.saved), case.saved, "old_mesh"),
            *scripts.dtensor_lines("wanted", _shards(np.zeros_like(array), case.wanted), case.wanted, "new_mesh"),
            'dcp.save({"w": saved}, checkpoint_id=f"{folder}/checkpoint")',
            'dcp.load({"w": wanted}, checkpoint_id=f"{folder}/checkpoint")',
            scripts.expect_shard_line("wanted.to_local()", [shard_of(array, case.wanted, rank) for rank in ranks]),
        ]
        if all(case.chunk_lists):
            lengths = [read[-1] for read in _listed_reads(case, release)]
            body += [
                f"old, new = ([dcp.ChunkStorageMetadata(*box) for box in boxes] for boxes in {case.chunk_lists})",
                "stored = dcp.TensorStorageMetadata(None, None, old)",
                'items = dcp.planner_helpers.create_read_items_for_chunk_list("w", stored, new)',
                f'expect("read lengths", {lengths}, [tuple(item.lengths) for item in items])',
            ]
        return scripts.script(len(ranks), body, ["import torch.distributed.checkpoint as dcp"])


AREA = ReadsArea()
