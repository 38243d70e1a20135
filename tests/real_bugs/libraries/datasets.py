"""Hugging Face datasets."""

from tests.real_bugs.bug import Bug, all_but, ranks_coincide

BUGS = {
    "datasets-skip": Bug(
        "https://github.com/huggingface/datasets/issues/8568",
        "`skip()` undoes the split by rank, so every rank reads the whole stream",
        "datasets",
        "5.0.1",
        "5.1.0",
        "datasets_stream.py",
        ranks_coincide("samples"),
        ("same-samples", "repeated-samples"),
        companions=("httpx==0.28.1", "httpcore==1.0.9"),
        absent=all_but("datasets", "pandas"),
    ),
}
