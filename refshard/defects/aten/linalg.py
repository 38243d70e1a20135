"""Linear algebra and Fourier transforms."""

from refshard.cases.aten import AtenCall, TensorArgument, operand
from refshard.defects.aten.entry import (
    PARTIALS,
    SHARDS,
    aten_defect,
    call,
    cut_dims,
    has_empty_shard,
    on_shards,
    pending,
    ran_on_shards,
    stays_sharded,
)
from refshard.defects.symptom import Symptom
from refshard.layout import Layout
from refshard.releases import since

_DIAGONALS = [[[2, 0], [0, 3]], [[1, 0], [0, 5]]]


def _shards_a_broadcast(call: AtenCall, trailing: int) -> bool:
    """Whether operands are sharded on one dim, counted from the left, that does not pair up between them."""
    layouts = [operand.layout for operand in call.operands if cut_dims(operand.layout)]
    batches = {
        layout.shape[:-trailing] for name, layout in _named_layouts(call) if name != "pivots" and layout in layouts
    }
    return len(batches) > 1


def _named_layouts(call: AtenCall) -> list[tuple[str, Layout]]:
    return [
        (name, argument.layout) for name, argument in call.arguments.items() if isinstance(argument, TensorArgument)
    ]


def _replicates_a_batch_of_matrices(call: AtenCall) -> bool:
    matrices, sides = call.layout(), call.layout("B")
    offset = sides.ndim - matrices.ndim
    return any(
        given.is_replicate() and side.is_shard() and side.dim >= offset and matrices.shape[side.dim - offset] > 1  # type: ignore[union-attr]
        for given, side in zip(matrices.placements, sides.placements)
    )


def _has_tolerances_per_matrix(call: AtenCall) -> bool:
    tolerances = [call.arguments.get(name) for name in ("atol", "rtol")]
    return bool(cut_dims(call.layout())) and any(tolerance and tolerance.layout.numel > 1 for tolerance in tolerances)


_MISFIT = "must match the size of tensor|Expected .* but got|Incompatible|must be batches of square"

ENTRIES = (
    aten_defect(
        id="solve-shards-broadcast-batch",
        cause="Solvers shard dim d of every operand together, although operands that broadcast pair up from the right.",
        ops="cholesky_solve triangular_solve linalg_solve_triangular linalg_lu_solve linalg_ldl_solve _linalg_solve_ex",
        placements=SHARDS,
        rule="_ops/_math_ops.py: linalg_batch_dim_strategy",
        releases=since("2.13"),
        was_searched_for=True,
        symptom=on_shards("each rank's own matrices solved against its own right-hand sides", stays_sharded),
        raises=_MISFIT,
        pinned=call(
            "cholesky_solve", self=operand((2, 2, 1), "S(0)"), input2=operand((2, 2, 2, 2), "S(0)", [_DIAGONALS] * 2)
        ),
        when=lambda call: _shards_a_broadcast(call, 2),
    ),
    aten_defect(
        id="solve-triangular-replicates-batch",
        cause="solve_triangular shards the batch of right-hand sides while it keeps a batch of matrices whole.",
        ops="linalg_solve_triangular",
        placements=SHARDS,
        rule="_ops/_math_ops.py: linalg_batch_dim_strategy",
        releases=since("2.13"),
        was_searched_for=True,
        symptom=on_shards("every matrix solved against the rank's own right-hand sides", stays_sharded),
        raises=_MISFIT,
        pinned=call(
            "linalg_solve_triangular",
            self=operand((2, 2, 2), "R", _DIAGONALS),
            B=operand((2, 2, 1), "S(0)"),
            upper=True,
        ),
        when=_replicates_a_batch_of_matrices,
    ),
    aten_defect(
        id="cross-shards-broadcast-dim",
        cause="cross shards a dim of length 1 that should broadcast, so all ranks but the first get nothing of "
        "that operand.",
        ops="linalg_cross",
        placements=SHARDS,
        rule="_ops/_math_ops.py: linalg_cross_strategy",
        releases=since("2.16"),
        was_searched_for=True,
        symptom=on_shards("an empty shard on all ranks but the first", stays_sharded),
        raises=_MISFIT,
        pinned=call("linalg_cross", self=operand((2, 3), "S(0)"), other=operand((1, 3), "S(0)")),
        when=lambda call: any(
            call.layout().shape[dim] != call.layout("other").shape[dim]
            for dim in {*cut_dims(call.layout())} & {*cut_dims(call.layout("other"))}
        ),
    ),
    aten_defect(
        id="pinv-replicates-tolerances",
        cause="pinv shards the batch of matrices while it keeps a tensor of their tolerances whole.",
        ops="linalg_pinv",
        placements=SHARDS,
        rule="_ops/_math_ops.py: linalg_pinv_strategy",
        releases=since("2.13"),
        was_searched_for=True,
        symptom=on_shards("the rank's own matrices under every tolerance", stays_sharded),
        raises=_MISFIT,
        pinned=call(
            "linalg_pinv.atol_rtol_tensor", self=operand((2, 2, 2), "S(0)", _DIAGONALS), atol=operand((2,), "R", [0, 4])
        ),
        when=_has_tolerances_per_matrix,
    ),
    aten_defect(
        id="pinv-takes-partial-tolerances",
        cause="pinv's rule wants its tolerances whole, but keyword arguments are not redistributed.",
        ops="linalg_pinv",
        placements=PARTIALS,
        rule="_dispatch.py: OpDispatcher.redistribute_local_args",
        releases=since("2.13"),
        was_searched_for=True,
        symptom=Symptom("the pseudo-inverse under the rank's own term of the tolerance", ran_on_shards),
        pinned=call("linalg_pinv.atol_rtol_tensor", self=operand((1, 1), "R", [2]), atol=operand((), "P(sum)", [1.5])),
        when=lambda call: any(
            pending(tolerance) for name in ("atol", "rtol") if (tolerance := call.arguments.get(name))
        ),
    ),
    aten_defect(
        id="empty-out-keeps-its-shape",
        cause="An out= tensor with no elements is resized on each rank, and its DTensor keeps the old shape.",
        ops="_linalg_det",
        placements=SHARDS + PARTIALS,
        rule="_dispatch.py: OpDispatcher",
        releases=("2.13",),
        was_searched_for=True,
        symptom=Symptom("shards of the right shape, under the shape that out= had", ran_on_shards),
        pinned=call(
            "_linalg_det.result",
            A=operand((0, 1, 1)),
            result=operand((0,)),
            LU=operand((0,)),
            pivots=operand((0,), dtype="int32"),
        ),
        when=lambda call: "LU" in call.arguments and not call.layout("A").numel,
    ),
    aten_defect(
        id="fft-of-empty-shard",
        cause="A Fourier transform raises on the ranks whose shard of the batch is empty.",
        ops="_fft_c2c _fft_r2c _fft_c2r",
        placements=SHARDS,
        rule="_ops/_tensor_ops.py: fft_single_dim_strategy",
        releases=("2.13",),
        raises="MKL FFT error",
        pinned=call("_fft_r2c", self=operand((4, 2), "S(0)", mesh=3), dim=[1], normalization=0, onesided=True),
        when=lambda call: has_empty_shard(call.layout()),
    ),
    aten_defect(
        id="addmv-without-rows",
        cause="On a rank with no rows of the matrix, addmv returns the operand that should have been broadcast "
        "to none.",
        ops="addmv",
        placements=SHARDS,
        rule="_decompositions.py: DecompShardingStrategy, whose rows are run by the op's own kernel",
        releases=since("2.11"),
        was_searched_for=True,
        symptom=on_shards("one element where the shard should be empty", stays_sharded),
        # From 2.16 on, only integers with fractional factors go this way.
        pinned=call(
            "addmv",
            self=operand((1,), dtype="int64", mesh=3),
            mat=operand((4, 1), "S(0)", dtype="int64", mesh=3),
            vec=operand((1,), dtype="int64", mesh=3),
            beta=0.2,
            alpha=0.6,
        ),
        when=lambda call: has_empty_shard(call.layout("mat")) and not cut_dims(call.layout()),
    ),
)
