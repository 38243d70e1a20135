"""Convolutions, pooling, batch norm and attention."""

import math

from refshard.cases.aten import AtenCall, operand
from refshard.defects.aten.entry import (
    PARTIALS,
    SHARDS,
    aten_defect,
    call,
    cut_dims,
    has_empty_shard,
    local_lengths,
    on_shards,
    pending,
    ran_on_shards,
    stays_sharded,
)
from refshard.defects.entry import GITHUB
from refshard.defects.symptom import Failure, Symptom
from refshard.releases import ALL_RELEASES, since


def _needs_a_move(call: AtenCall) -> bool:
    """Whether any operand is placed otherwise than with the batch sharded and the weights replicated."""
    batches = [call.layout(name) for name in ("input", "grad_output") if name in call.arguments]
    others = [call.arguments[name].layout for name in ("weight", "bias") if call.arguments.get(name)]
    short = math.prod(call.layout("input").shape[:1]) < call.layout("input").num_shards
    batch_is_ready = all(not batch.partials and set(cut_dims(batch)) <= {0} for batch in batches) and not short
    return not batch_is_ready or any(other.partials or cut_dims(other) for other in others)


def _has_an_indivisible_shard(call: AtenCall) -> bool:
    given = call.arguments
    if call.family == "pixel_unshuffle":
        return bool((local_lengths(call.layout(), [-2, -1]) % given["downscale_factor"]).any())
    dim, factor = (1, given["groups"]) if "groups" in given else (-3, given["upscale_factor"] ** 2)
    return bool((local_lengths(call.layout(), dim) % factor).any())


_CONVOLUTION_ERRORS = (
    "kernel size should be greater than zero|"
    "Given (groups|weight|transposed)|Expected a tensor of dimension|Kernel size can't be greater|Calculated "
    "padded input"
    "|could not create|[Ee]xpected .* but got|zero batch or zero channel|must match the size|too many indices"
    "|out of range"
)

ENTRIES = (
    aten_defect(
        id="convolution-skips-redistribute",
        cause="A convolution, forward or backward, never makes the redistributes that its rule asks for, so it takes a "
        "Partial or a shard for the whole operand.",
        ops="convolution convolution_backward",
        placements=SHARDS + PARTIALS,
        rule="_tp_conv.py: convolution_handler and convolution_backward_handler",
        releases=ALL_RELEASES,
        symptom=Symptom("the convolution of each rank's own operands", ran_on_shards),
        raises=_CONVOLUTION_ERRORS,
        pinned=call(
            "convolution",
            input=operand((1, 1, 1, 2)),
            weight=operand((1, 1, 1, 1), "P(sum)"),
            bias=operand((1,)),
            stride=[1, 1],
            padding=[0, 0],
            dilation=[1, 1],
            transposed=False,
            output_padding=[0, 0],
            groups=1,
        ),
        when=_needs_a_move,
        upstream=f"{GITHUB}/pull/186129",
    ),
    aten_defect(
        id="attention-mask-is-not-moved",
        cause="Tensors that are passed by keyword are never redistributed, so attention takes a Partial or "
        "sharded mask "
        "for the whole.",
        ops="_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward",
        placements=SHARDS + PARTIALS,
        rule="_dispatch.py: redistribute_local_args",
        releases=since("2.13"),
        symptom=Symptom("attention under each rank's own mask", ran_on_shards),
        raises="must match the|invalid for input of size",
        pinned=call(
            "_scaled_dot_product_flash_attention_for_cpu",
            query=operand((1, 1, 1, 2)),
            key=operand((1, 1, 2, 2), "R", [0, 0, 0, 0]),
            value=operand((1, 1, 2, 2)),
            attn_mask=operand((1, 2), "P(sum)"),
        ),
        when=lambda call: (mask := call.arguments.get("attn_mask")) and (pending(mask) or cut_dims(mask.layout)),
        upstream=f"{GITHUB}/issues/167977",
    ),
    aten_defect(
        id="pooling-without-channels",
        cause="Pooling shards the channels however few they are, and raises on the ranks that get none.",
        ops="avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d "
        "adaptive_max_pool3d "
        "_adaptive_avg_pool2d _adaptive_avg_pool3d fractional_max_pool2d fractional_max_pool3d "
        "adaptive_max_pool2d_backward adaptive_max_pool3d_backward avg_pool2d_backward avg_pool3d_backward "
        "max_pool2d_with_indices_backward max_pool3d_with_indices_backward _adaptive_avg_pool2d_backward "
        "_adaptive_avg_pool3d_backward max_unpool2d max_unpool3d",
        placements=SHARDS,
        rule="_ops/_math_ops.py: the rule of pooling",
        releases=since("2.13"),
        raises="optional 0 dim batch size|non-zero size for non-batch",
        pinned=call("avg_pool2d", self=operand((1, 4, 1, 1), "S(1)", mesh=3), kernel_size=[1, 1]),
        when=lambda call: (
            not local_lengths(call.layout(), None)[:, 1:].all()
            or (call.layout().ndim == (4 if "3d" in call.family else 3) and has_empty_shard(call.layout()))
        ),
    ),
    aten_defect(
        id="pooling-shards-rows-as-channels",
        cause="Unpooling and the backward of pooling take dim 1 for the channels, though without a batch it is "
        "the height.",
        ops="_adaptive_avg_pool2d_backward max_pool2d_with_indices_backward max_unpool2d max_unpool3d",
        placements=SHARDS + PARTIALS,
        rule="_ops/_math_ops.py: interp_pool_1out_2in_strategy and pool_backward_strategy",
        releases=("2.13",),
        was_searched_for=True,
        symptom=on_shards("each rank's own rows, pooled by themselves", stays_sharded),
        raises="[Ee]xpected|invalid max index|non-zero size",
        pinned=call(
            "_adaptive_avg_pool2d_backward", grad_output=operand((1, 3, 1), "S(1)"), self=operand((1, 4, 1), "S(1)")
        ),
        when=lambda call: call.layout().ndim == (4 if "3d" in call.family else 3) and 1 in cut_dims(call.layout()),
    ),
    aten_defect(
        id="shuffle-of-indivisible-shard",
        cause="Pixel and channel shuffles keep a shard whose length their factor does not divide, and raise on "
        "its rank.",
        ops="pixel_shuffle pixel_unshuffle channel_shuffle",
        placements=SHARDS,
        rule="_decompositions.py: DecompShardingStrategy, which traces on a mesh of one rank, where every view divides",
        releases=since("2.13"),
        raises="divisible by",
        pinned=call("pixel_unshuffle", self=operand((1, 3, 6), "S(2)", mesh=4), downscale_factor=3),
        when=_has_an_indivisible_shard,
    ),
    aten_defect(
        id="batch-norm-without-channels",
        cause="The backward of batch norm divides by zero, which kills the process, on a rank that gets no channels.",
        ops="native_batch_norm_backward",
        placements=SHARDS,
        rule="_ops/_math_ops.py: batch_norm_backward_strategy, or before 2.16 the op's decomposition",
        releases=since("2.13"),
        failures=(Failure.CRASH,),
        symptom=Symptom("that rank is killed by SIGFPE", lambda seen: "SIGFPE" in seen.report),
        pinned=call(
            "native_batch_norm_backward",
            grad_out=operand((2, 4), "S(1)", mesh=3),
            input=operand((2, 4), "S(1)", mesh=3),
            weight=None,
            running_mean=None,
            running_var=None,
            save_mean=operand((4,), "S(0)", mesh=3),
            save_invstd=operand((4,), "S(0)", mesh=3),
            train=True,
            eps=1e-5,
            output_mask=[True, False, False],
        ),
        when=lambda call: has_empty_shard(call.layout("input")),
    ),
)
