"""Torchtitan's DeepSeek-V3 with expert, context and pipeline parallelism, each right and with a planted fault."""

from tests.outside.programs import DRIVERS, Program

# Its default, checkpointing by op, fails in torch 2.13 with expert parallelism: pytorch/torchtitan#3427.
_SETTINGS = (
    "--job.config_file torchtitan/models/deepseek_v3/train_configs/debug_model.toml --training.dataset_path tiny "
    "--training.steps 3 --training.seq_len 32 --debug.seed 0 --training.local_batch_size 2 "
    "--activation_checkpoint.mode full"
)
_EXPERTS = "--parallelism.expert_parallel_degree 2"
_CONTEXT = "--parallelism.context_parallel_degree 2"
_PIPELINE = "--parallelism.pipeline_parallel_degree 2"
_VIRTUAL_STAGES = f"{_PIPELINE} --parallelism.pipeline_parallel_schedule Interleaved1F1B --repair-pipeline"
_CLIPPED = "dense --training.max_norm 0.1"  # Its norm is under the usual 1.


def _program(flavor: str, parallel: str, cause: str | None = None, dtype: str = "bfloat16") -> Program:
    alone = f"{_SETTINGS} --model.flavor {flavor} --training.mixed_precision_param {dtype}"
    launch = "torchtitan 0.2.2", "torchtitan", f"{DRIVERS}/titan_train.py", 2, f"{alone} {parallel}"
    return Program(*launch, (f"--reference-args={alone}",), verdict="FAIL" if cause else "PASS", cause=cause)


PROGRAMS = {
    "titan-experts": _program("tiny", _EXPERTS),
    "titan-experts-faulty": _program("tiny", f"{_EXPERTS} --fault averaged-experts", "factor"),
    "titan-context": _program("tiny", _CONTEXT, dtype="float32"),
    "titan-context-faulty": _program("tiny", f"{_CONTEXT} --fault positions", "unknown", "float32"),
    "titan-pipeline": _program(_CLIPPED, _VIRTUAL_STAGES),
    "titan-pipeline-faulty": _program(_CLIPPED, f"{_VIRTUAL_STAGES} --fault stage-norm", "scaled"),
    "titan-pipeline-as-released": _program("tiny", _PIPELINE, "scaled"),
}
