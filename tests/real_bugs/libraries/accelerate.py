"""accelerate."""

from functools import partial

from tests.real_bugs.bug import OPTIONAL, Bug, Shown, all_but, is_scaled, ranks_overlap, second_launch_parts

_PULLS = "https://github.com/huggingface/accelerate/pull"
_bug = partial(Bug, package="accelerate", driver="accelerate_classify.py", absent=OPTIONAL)


def _epochs_are_alike(shown: Shown) -> bool:
    samples = shown["samples"][0]
    return samples[: len(samples) // 2] == samples[len(samples) // 2 :]


BUGS = {
    "accelerate-shuffle": _bug(
        f"{_PULLS}/2694",
        "Ranks with their own seeds each shuffle in their own way, so their shards overlap",
        faulty="0.29.3",
        fixed="0.30.0",
        args="--shuffle loader",
        symptom=ranks_overlap("samples"),
        causes=("repeated-samples", "dropped-samples"),
    ),
    "accelerate-set-epoch": _bug(
        f"{_PULLS}/3556",
        "On several ranks `set_epoch` does not reach the sampler",
        faulty="1.6.0",
        fixed="1.7.0",
        args="--shuffle by-epoch --epochs 2",
        symptom=lambda faulty, fixed: _epochs_are_alike(faulty) and not _epochs_are_alike(fixed),
        causes=("same-order",),
        miss="The same order in every epoch is only a warning, since it may be meant.",
    ),
    "accelerate-sync-each-batch": _bug(
        f"{_PULLS}/2790",
        "`sync_each_batch` also steps the optimizer after each microbatch",
        faulty="0.30.1",
        fixed="0.31.0",
        args="--batch-size 2 --accumulate 2 --sync-each-batch",
        reference_args="--batch-size 8",
        symptom=is_scaled("steps", 2),
        causes=("factor", "stopped-late"),
    ),
    "accelerate-resumed-epoch": _bug(
        f"{_PULLS}/4071",
        "A resume in the middle of an epoch goes on in the first epoch's order",
        faulty="1.14.0",
        fixed="1.15.0",
        driver="accelerate_resume.py",
        resume_args="--resume",
        symptom=second_launch_parts("samples"),
        causes=("data",),
    ),
    "accelerate-saved-adapter": _bug(
        f"{_PULLS}/4206",
        "Under FSDP2 a saved LoRA adapter has only rank 0's shards",
        faulty="1.14.0",
        fixed="1.15.0",
        driver="accelerate_lora.py",
        symptom=is_scaled("saved elements", 1 / 2),
        causes=("misplaced", "missing"),
        companions=("peft==0.19.1",),  # Later releases gather the shards themselves.
        absent=all_but("transformers", "peft"),
    ),
}
