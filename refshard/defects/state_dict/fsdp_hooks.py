"""FSDP's hooks for cutting and gathering a state dict's tensors."""

import numpy as np

from refshard.cases.state import FsdpCase, TensorCase
from refshard.defects.entry import GITHUB, Defect, Reach
from refshard.defects.state_dict.sharded_tensors import has_empty_twins
from refshard.defects.symptom import Failure, Observation, Symptom, hangs_in
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.releases import ALL_RELEASES, until


def _is_uneven_weight(case: FsdpCase) -> bool:
    layout = case.tensor.layout
    sharded = [dim for dim, chain in enumerate(layout.splits) if chain] if layout else []
    return case.extension == "tensor-parallel" and any(case.tensor.shape[dim] % case.mesh.shape[-1] for dim in sharded)


def _has_a_rank_without_rows(case: FsdpCase) -> bool:
    layout = case.tensor.layout
    is_cut_twice = case.hook == "chunk_dtensor" and layout is not None and layout.placements[0].is_shard(0)
    return is_cut_twice and layout is not None and layout.numel > 0 and not layout.local_numels.all()


def _chunks_no_rows(case: FsdpCase) -> bool:
    tensor = case.tensor
    shapes = [tensor.shape, *(shard.shard_sizes for shard in tensor.shards)]
    shapes += [tensor.layout.local_shape(rank) for rank in tensor.layout.mesh.members] if tensor.layout else []
    return case.hook == "chunk_tensor" and any(shape[:1] == (0,) for shape in shapes)


def _chunks_in_a_renumbered_group(case: FsdpCase) -> bool:
    return case.hook == "chunk_tensor" and case.mesh.ndim > 1 and case.mesh.shape[-1] > 1


def _is_taken_as_even(seen: Observation) -> bool:
    layout, parts = seen.case.tensor.layout, seen.case.mesh.shape[-1]
    dim, columns = layout.placements[0].dim, [rank % parts for rank in seen.case.mesh.members]
    if seen.report.endswith("shape"):
        scale = np.where(np.arange(layout.ndim) == dim, parts, 1)
        return seen.shows([tuple((layout.local_shapes[column] * scale).tolist()) for column in columns])
    if seen.report.endswith("held at"):
        starts = np.arange(parts)[:, None] * (np.arange(layout.ndim) == dim) * (layout.shape[dim] // parts)
        shifts = starts - layout.offsets
        return seen.shows(
            [[tuple((at + shifts[column]).tolist()) for at in held] for held, column in zip(seen.expected, columns)]
        )
    # Cutting rows again first gathers them, from ranks that disagree on how many there are.
    return bool(seen.case.hook == "chunk_dtensor" and dim == 0 and (seen.failure is Failure.CRASH or not layout.numel))


def _is_labelled_by_group_rank(seen: Observation) -> bool:
    per_turn = seen.case.mesh.size // seen.case.mesh.shape[0]
    return seen.report.endswith("holder") and seen.shows(
        [[rank // per_turn for rank in held] for held in seen.expected]
    )


ENTRIES = (
    Defect(
        id="fsdp-uneven-weight",
        area="fsdp",
        cause="FSDP's tensor-parallel extension takes shards to be even, so uneven ones get wrong offsets and shapes.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA, Failure.WRONG_METADATA, Failure.ERROR, Failure.CRASH),
        error_pattern="overlap|exceeds tensor dim|does not match tensor volume",
        symptom=Symptom(
            "the global shape and offsets of an even split into shards like this rank's", _is_taken_as_even
        ),
        pinned=FsdpCase(
            Mesh((1, 2)), "chunk_dtensor", TensorCase((3,), layout=Layout((3,), Mesh(2), "S(0)")), "tensor-parallel"
        ),
        predicate=lambda case: case.hook != "flatten" and _is_uneven_weight(case),
        upstream=f"{GITHUB}/pull/188947",
    ),
    Defect(
        id="fsdp-empty-weight-shard",
        area="fsdp",
        cause="In the tensor-parallel chunk_dtensor, a rank with no rows skips the gather that its peers wait in.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.HANG,),
        symptom=hangs_in("some ranks wait in an all-gather", "all_gather|wait_tensor"),
        pinned=FsdpCase(
            Mesh((2, 2)), "chunk_dtensor", TensorCase((1,), layout=Layout((1,), Mesh(2), "S(0)")), "tensor-parallel"
        ),
        predicate=_has_a_rank_without_rows,
    ),
    Defect(
        id="fsdp-chunk-zero-rows",
        area="fsdp",
        cause="With no rows, FSDP's chunk_tensor gives every rank the same empty shard, and calls that overlap.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="ValueError: Shards .* overlap",
        pinned=FsdpCase(Mesh(2), "chunk_tensor", TensorCase((0,))),
        predicate=_chunks_no_rows,
    ),
    Defect(
        id="fsdp-chunk-empty-twins",
        area="fsdp",
        cause="FSDP's chunk_tensor rebuilds a ShardedTensor, and takes its identical empty shards to overlap.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="ValueError: Shards .* overlap",
        pinned=FsdpCase(Mesh((1, 2)), "chunk_tensor", TensorCase((1, 0), dim=1, owners=(0, 1)), "tensor-parallel"),
        predicate=lambda case: case.hook == "chunk_tensor" and has_empty_twins(case.tensor),
    ),
    Defect(
        id="fsdp-nested-group-rank",
        area="fsdp",
        cause="The tensor-parallel chunk_tensor places shards by group rank, which fails in a group without rank 0.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="Global rank . does not exist in input process group",
        pinned=FsdpCase(
            Mesh((2, 1)), "chunk_tensor", TensorCase((2,), layout=Layout((2,), Mesh(1), "R")), "tensor-parallel"
        ),
        predicate=lambda case: case.hook == "chunk_tensor" and bool(case.tensor.layout) and case.mesh.shape[0] > 1,
    ),
    Defect(
        id="fsdp-chunk-group-rank",
        area="fsdp",
        cause="FSDP's chunk_tensor labels a local shard with its group rank, where the metadata has the global one.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_METADATA,),
        symptom=Symptom("the rank within the group", _is_labelled_by_group_rank),
        pinned=FsdpCase(Mesh((1, 2)), "chunk_tensor", TensorCase((1,))),
        predicate=_chunks_in_a_renumbered_group,
    ),
)
