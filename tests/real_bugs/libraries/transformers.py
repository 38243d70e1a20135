"""transformers."""

from functools import partial

from tests.real_bugs.bug import Bug, all_but, differs, ranks_part

_REPOSITORY = "https://github.com/huggingface/transformers"
_bug = partial(Bug, package="transformers", driver="transformers_lm.py", absent=all_but("transformers"))

BUGS = {
    "transformers-accumulation": _bug(
        f"{_REPOSITORY}/pull/34191",
        "Each microbatch's loss is a mean over its own tokens",
        faulty="4.45.2",
        fixed="4.46.3",
        args="--batch-size 2 --accumulate 4",
        nproc=1,
        reference_args="--batch-size 8",
        symptom=differs("first moments"),
        causes=("sample-weights",),
        companions=("accelerate==1.0.1", "tokenizers==0.20.3", "huggingface-hub==0.34.4"),
    ),
    "transformers-token-mean": _bug(
        f"{_REPOSITORY}/issues/34242",
        "By default each rank's loss is a mean over its own tokens",
        faulty="4.53.3",
        fixed="4.54.1",
        symptom=differs("first moments"),
        causes=("sample-weights",),
        companions=("accelerate==1.7.0", "tokenizers==0.21.4", "huggingface-hub==0.34.4"),
        absent=(*all_but("transformers"), "kernels"),
    ),
    "transformers-query-norm": _bug(
        f"{_REPOSITORY}/pull/43722",
        "Under tensor parallelism the gradients of Qwen3's query and key norms are not all-reduced",
        faulty="5.2.0",
        fixed="5.3.0",
        driver="transformers_tensor_parallel.py",
        symptom=ranks_part("query norm gradient"),
        causes=("summed", "unreduced"),
        companions=(
            "accelerate==1.14.0",
            "tokenizers==0.22.2",
            "huggingface-hub==1.5.0",
            "httpx==0.28.1",
            "httpcore==1.0.9",
        ),
    ),
}
