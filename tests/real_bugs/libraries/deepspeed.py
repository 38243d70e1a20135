"""DeepSpeed. One late release has all the fixes, so that few are installed."""

from functools import partial

import numpy as np

from tests.real_bugs.bug import Bug, Shown, are_close, is_a_race, is_scaled, ranks_part

GITHUB = "https://github.com/deepspeedai/DeepSpeed"
DeepSpeedBug = partial(
    Bug, package="deepspeed", faulty="0.18.9", fixed="0.20.4", driver="deepspeed_zero.py", absent=("transformers",)
)


def ratio(label: str, faulty: Shown, fixed: Shown) -> np.ndarray:
    return np.array(faulty[label]) / np.array(fixed[label])


def norm_is_too_small(faulty: Shown, fixed: Shown) -> bool:
    return bool((ratio("first norm", faulty, fixed) < 0.9).all())


def only_first_stage_is_divided(faulty: Shown, fixed: Shown) -> bool:
    first, last = ratio("first moments", faulty, fixed)
    return np.allclose(first, 1 / 4) and np.allclose(last, 1)


def is_clipped_too_little(faulty: Shown, fixed: Shown) -> bool:
    factor = ratio("first moments", faulty, fixed)[0, 0]
    return factor > 1.001 and is_scaled("first moments", factor)(faulty, fixed)


def only_split_matrix_differs(faulty: Shown, fixed: Shown) -> bool:
    return [are_close(faulty[name], fixed[name], 0.1) for name in ("up", "middle", "down")] == [True, False, True]


def matrices_move(least: float, most: float):
    """How far Muon's three matrices move in the faulty release, over how far in the fixed one."""
    return lambda faulty, fixed: all(least < moved < most for moved in ratio("first update", faulty, fixed)[0, 1:4])


BUGS = {
    "deepspeed-last-microbatch": DeepSpeedBug(
        f"{GITHUB}/pull/7985",
        "ZeRO-1 with float32 gradients adds the last microbatch after the all-reduce",
        args="--stage 1 --bf16 --fp32-gradients --accumulate 2",
        symptom=ranks_part("first norm"),
        causes=("averaged", "unreduced"),
    ),
    "deepspeed-pipeline-scale": DeepSpeedBug(
        f"{GITHUB}/pull/8154",
        "Every pipeline stage divides the gradient by the count of microbatches again",
        driver="deepspeed_pipeline.py",
        symptom=only_first_stage_is_divided,
        causes=("factor",),
    ),
    "deepspeed-expert-clipping": DeepSpeedBug(
        f"{GITHUB}/pull/8478",
        "Clipping averages the norms of ranks that have different experts",
        driver="deepspeed_experts.py",
        symptom=is_clipped_too_little,
        causes=("scaled",),
    ),
    "deepspeed-muon-split-matrix": DeepSpeedBug(
        f"{GITHUB}/pull/8141",
        "Muon orthogonalises a partly reduced gradient where ZeRO-2 splits a matrix",
        args="--optimizer Muon",
        symptom=only_split_matrix_differs,
        causes=("averaged", "unreduced"),
        miss="It names the one wrong matrix. What reaches the optimizer is already orthogonalised, so the partial sum "
        "leaves no pattern.",
    ),
    "deepspeed-reused-module": DeepSpeedBug(
        f"{GITHUB}/issues/8224",
        "A module's second use, outside the engine's call, is not divided by the count of microbatches",
        args="--bf16 --encode-twice --accumulate 2",
        reference_args="--bf16 --encode-twice",
        symptom=lambda faulty, fixed: bool((ratio("first norm", faulty, fixed) > 1.02).all()),  # Past bfloat16.
        causes=("factor",),
        miss="Only one of the gradient's two terms has the wrong factor. The finding says where that term joins, and "
        "has no cause.",
    ),
    "deepspeed-offload-microbatches": DeepSpeedBug(
        f"{GITHUB}/pull/7967",
        "Offload keeps only the first and the last microbatch",
        args="--accumulate 4 --offload",
        reference_args="--accumulate 4",
        symptom=norm_is_too_small,
        causes=("accumulation",),
    ),
    "deepspeed-offload-own-boundary": DeepSpeedBug(
        f"{GITHUB}/pull/7981",
        "Offload keeps only the last backward pass, if the script marks the step's end",
        args="--accumulate 2 --own-boundary --offload",
        reference_args="--accumulate 2 --own-boundary",
        symptom=norm_is_too_small,
        causes=("accumulation",),
    ),
    "deepspeed-zero2-accumulation": DeepSpeedBug(
        f"{GITHUB}/issues/7718",
        "ZeRO-2 keeps only the last microbatch",
        faulty="0.18.2",
        args="--accumulate 2",
        reference_args="--accumulate 2 --stage 1",
        symptom=norm_is_too_small,
        causes=("accumulation",),
    ),
    "deepspeed-bf16-without-zero": DeepSpeedBug(
        f"{GITHUB}/pull/7839",
        "In bfloat16 without ZeRO, gradients are never cleared",
        faulty="0.18.5",
        args="--bf16 --torch-adam --stage 0",
        reference_args="--bf16 --torch-adam --stage 1",
        symptom=lambda faulty, fixed: bool((np.diff(ratio("later norms", faulty, fixed)) > 0.1).all()),
        causes=("scaled",),
        miss="The fixed release really differs from ZeRO-1 too: it takes a step on zeros as it starts, so Adam's count"
        " is one ahead.",
    ),
    "deepspeed-bucket-refilled": DeepSpeedBug(
        f"{GITHUB}/pull/5606",
        "With `overlap_comm`, a bucket is refilled while its all-reduce may still be running",
        faulty="0.14.2",
        fixed="0.14.3",
        driver="deepspeed_early_zero.py",
        args="--bf16 --overlap 800",
        symptom=is_a_race("first update"),
        causes=("race",),
    ),
    "deepspeed-gradient-freed": DeepSpeedBug(
        f"{GITHUB}/pull/7965",
        "With `overlap_comm`, a gradient larger than a bucket is freed while its reduction may still be writing it",
        args="--bf16 --overlap 600",
        symptom=is_a_race("first update"),
        causes=("race",),
    ),
    "deepspeed-muon-microbatches": DeepSpeedBug(
        f"{GITHUB}/issues/8443",
        "ZeRO-3 applies Muon to each microbatch",
        args="--optimizer Muon --stage 3 --accumulate 4",
        reference_args="--optimizer Muon --stage 3",
        symptom=matrices_move(1.5, 4),
        causes=("optimizer-state",),
        miss="It names just Muon's three matrices. ZeRO hands the optimizer the update in the gradient's place, so "
        "there is no pattern.",
    ),
    "deepspeed-muon-without-zero": DeepSpeedBug(
        f"{GITHUB}/issues/8441",
        "Without ZeRO, Muon is plain SGD",
        args="--optimizer Muon --stage 0",
        reference_args="--optimizer Muon --stage 1",
        symptom=matrices_move(0, 0.2),
        causes=("optimizer-state",),
        miss="No verdict: under ZeRO the optimizer receives Muon's update, and without it the gradient.",
    ),
}
