"""What differs between torch releases, as data."""

import re
from dataclasses import dataclass
from typing import Literal

from refshard.errors import InputError
from refshard.text import quoted

DEFAULT_RELEASE = "2.13"
_MINORS = 10_000
"""More than any major version has, so that 3.0 lies beyond every 2.x."""

_FLOAT8 = {"float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"}
_GLOO_MISSING_DTYPES = frozenset({"int16", "uint16", "uint32", "uint64", *_FLOAT8})


@dataclass(frozen=True)
class OpBehaviour:
    """How one release lists an op's strategies and picks one. The defaults are 2.13's."""

    prefers_unmoved: bool = True
    """Whether the last strategy that moves no input beats the first of the cheapest."""
    shardable_counts_blocks: bool = True
    """Whether the shardable predicates see split factors, and ask a length of 1 or more on a mesh dim of one rank."""
    drops_mixed_partials: bool = True
    inplace_keeps_output: bool = True
    """Whether an in-place op's output, and not only its input, must stay as it is placed."""
    checks_written_args: bool = True
    """Whether expansion matches `out=`, and refuses an in-place op that no strategy fits."""
    refuses_empty_expansion: bool = False
    pointwise: Literal["follow-first", "follow-widest", "expand"] = "expand"
    """Whether a pointwise op copies its most sharded input, and which on a tie, or weighs every strategy."""
    strided_views: bool = True
    """Whether a reshape may give a strided shard."""
    mean_needs_whole_blocks: bool = True
    """Whether a mean gathers strided shards of equal size, if their split factor does not divide them."""
    trusts_extrema: bool = True
    """Whether P(max) and P(min) pass through add, maximum, sign and the like, which NaN or infinity can upset."""
    partial_matmuls: frozenset[str] = frozenset({"mm", "bmm"})
    """The products that let a Partial operand through."""
    reductions: Literal["follow-any", "follow", "expand"] = "follow"
    """Whether a reduction follows its input, with any Partial or only its own, or weighs every strategy."""
    missing: frozenset[str] = frozenset()
    """The ops that the model has and the release has no rule for."""
    expands_t: bool = False
    """Whether `t()` weighs every strategy, and so moves a matrix that has fewer rows or columns than shards of them."""


@dataclass(frozen=True)
class GradientBehaviour:
    """Where one release puts the gradients of `redistribute`, `from_local` and `to_local`. The defaults are 2.13's."""

    keeps_partials: bool = True
    """Whether a redistribute's backward passes a Partial gradient on as Partial, where its input was one."""
    replicates_strided: bool = True
    """Whether a strided gradient of a Partial input becomes R, as a plainly sharded one does, and not a Partial."""
    replicates_terms: bool = True
    """Whether `from_local` and `to_local` take the gradient of a Partial to be R, and not that Partial."""
    from_local_takes_placements: bool = True
    """Whether `from_local` has `grad_placements`."""
    missing: frozenset[str] = frozenset()
    """The ops that the model differentiates, and whose backward runs an op that the release has no rule for."""


@dataclass(frozen=True)
class Release:
    """The choices that one torch release makes where the meaning leaves room. The defaults are 2.13's."""

    name: str
    ops: OpBehaviour = OpBehaviour()

    partition_ops: frozenset[str] = frozenset({"sum", "avg", "min", "max"})
    """The reduce ops that a replicated value can become a Partial of."""
    gloo_missing_dtypes: frozenset[str] = _GLOO_MISSING_DTYPES
    """The dtypes that Gloo's collectives cannot carry."""
    gloo_averages: bool = True
    gloo_has_all_to_all: bool = True
    nccl_missing_dtypes: frozenset[str] = frozenset({"int16", "uint16", "uint32", "uint64", "float8_e8m0fnu"})

    empty_offset_is_length: bool = True
    """Whether an empty shard's offset is its dim's length, and not a sum over its splits."""
    strides_follow_shape: bool = True
    """Whether local strides come from the local shape, and not from dividing the global strides."""
    strided_is_shard: bool = False
    """Whether `_StridedShard` is a `Shard`, equals one, and cuts only evenly."""
    distributes_partial: bool = True
    """Whether `distribute_tensor` can make a Partial."""

    has_shard_order: bool = True
    """Whether specs have shard orders, and there is a graph planner."""
    plans_undecodable_strided: bool = True
    """Whether strided placements that encode no shard order go to the greedy planner, or are refused."""
    merges_collectives: bool = True
    """Whether like steps merge on a flattened mesh."""
    skips_one_rank_steps: bool = True
    pads_empty_tensors: bool = True
    """Whether a tensor can be padded on one dim while a later dim is empty."""
    public_keeps_partial: bool = True
    """Whether `DTensor.redistribute` takes a target that leaves a Partial as it is."""
    zero_fills_shards: bool = False
    """Whether a plain shard can become P(sum), with zeros for what other ranks hold."""
    cost_follows_plan: bool = True
    """Whether the cost adds up the planner's moves, and not one move per mesh dim."""
    sweeps_reads: bool = True
    """Whether read items follow a sweep along the longest dim, and not the order of the chunk lists."""

    empty_shards_overlap_at_origin: bool = False
    """Whether two identical empty shards at offset zero count as overlapping."""
    validates_lone_plan_volume: bool = False
    """Whether a save of one plan is checked for gaps."""
    cpu_copy_allocates_sharded: bool = True
    """Whether `_create_cpu_state_dict` makes new ShardedTensor shards, and never pins empty or meta tensors."""
    fsdp2_widens_in_autograd: bool = False
    """Whether FSDP2's gradients have the reduce dtype from the start, and not only once they are accumulated."""

    gradients: GradientBehaviour = GradientBehaviour()


_RECORDS = (
    Release(
        "2.7",
        ops=OpBehaviour(
            prefers_unmoved=False,
            shardable_counts_blocks=False,
            drops_mixed_partials=False,
            inplace_keeps_output=False,
            checks_written_args=False,
            pointwise="follow-first",
            reductions="follow-any",
            missing=frozenset({"dot", "argmax", "argmin", "alias"}),
            strided_views=False,
            mean_needs_whole_blocks=False,
            partial_matmuls=frozenset(),
        ),
        partition_ops=frozenset({"sum"}),
        gloo_missing_dtypes=_GLOO_MISSING_DTYPES | {"complex64", "complex128"},
        gloo_averages=False,
        gloo_has_all_to_all=False,
        empty_offset_is_length=False,
        strides_follow_shape=False,
        strided_is_shard=True,
        distributes_partial=False,
        has_shard_order=False,
        merges_collectives=False,
        skips_one_rank_steps=False,
        pads_empty_tensors=False,
        public_keeps_partial=False,
        cost_follows_plan=False,
        sweeps_reads=False,
        empty_shards_overlap_at_origin=True,
        validates_lone_plan_volume=True,
        cpu_copy_allocates_sharded=False,
        gradients=GradientBehaviour(
            keeps_partials=False,
            replicates_terms=False,
            from_local_takes_placements=False,
            missing=frozenset({"maximum"}),
        ),
    ),
    Release(
        "2.11",
        strides_follow_shape=False,
        plans_undecodable_strided=False,
        gradients=GradientBehaviour(replicates_strided=False, from_local_takes_placements=False),
        ops=OpBehaviour(
            drops_mixed_partials=False,
            inplace_keeps_output=False,
            pointwise="follow-widest",
            strided_views=False,
            mean_needs_whole_blocks=False,
        ),
    ),
    Release("2.13"),
    Release(
        "2.16",
        zero_fills_shards=True,
        fsdp2_widens_in_autograd=True,
        ops=OpBehaviour(
            refuses_empty_expansion=True,
            trusts_extrema=False,
            partial_matmuls=frozenset({"mm", "bmm", "dot"}),
            reductions="expand",
            expands_t=True,
        ),
    ),
)
RELEASES = {release.name: release for release in _RECORDS}
ALL_RELEASES = tuple(RELEASES)
"""The names, oldest first."""


def since(first: str) -> tuple[str, ...]:
    """The names of this release and all later ones."""
    return ALL_RELEASES[ALL_RELEASES.index(first) :]


def until(last: str) -> tuple[str, ...]:
    """The names of this release and all earlier ones."""
    return ALL_RELEASES[: ALL_RELEASES.index(last) + 1]


def _minor_version(version: str) -> tuple[int, int]:
    found = re.match(r"\s*(?:torch[\s=-]*)?v?(\d{1,4})\.(\d{1,4})(?!\d)", version, re.IGNORECASE)
    if not found:
        raise InputError(f"{quoted(version)} is not a torch version. Write one like {DEFAULT_RELEASE!r}.")
    return int(found[1]), int(found[2])


def get_release(torch: "str | Release" = DEFAULT_RELEASE) -> Release:
    """The record for a version such as `2.13` or `2.13.0+cpu`."""
    if isinstance(torch, Release):
        return torch
    release = RELEASES.get(torch) or RELEASES.get("{}.{}".format(*_minor_version(str(torch))))
    if release is None:
        raise InputError(f"torch {quoted(torch)} has no record. Choose from: {', '.join(RELEASES)}.")
    return release


def nearest_release(version: str) -> Release:
    """The record for `version`, or else the closest one; the older wins a tie."""
    major, minor = _minor_version(version)

    def distance(name: str) -> tuple[int, int]:
        other_major, other_minor = _minor_version(name)
        return abs((other_major - major) * _MINORS + other_minor - minor), other_minor

    return RELEASES[min(RELEASES, key=distance)]
