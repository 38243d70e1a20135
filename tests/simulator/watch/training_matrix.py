"""Correct training scripts give no finding. The test suite runs a few of these; this module runs them all.

python -m tests.simulator.watch.training_matrix
"""

import importlib.util
import io
import itertools
import sys
from pathlib import Path

from refshard_sim.watch import run_script

TRAIN = Path(__file__).parents[3] / "examples/train.py"
PARALLELISM = {
    "transformer": ("ddp", "fsdp", "hsdp", "tp", "sp", "fsdp+tp", "fsdp+sp"),
    "llama": ("ddp", "fsdp", "fsdp+tp"),
}


def train(model, parallel, dtype, steps):
    arguments = ["--model", model, "--parallel", parallel, "--dtype", dtype, "--steps", str(steps)]
    return run_script(TRAIN, arguments, nproc=4, output=io.StringIO())


def faults(report, parallel):
    """What is wrong with the report of a correct run."""
    needed = ["collective", *["op"] * (parallel != "ddp"), *["fsdp_gather", "fsdp_reduce"] * ("sdp" in parallel)]
    found = [finding.to_json()["message"] for finding in report.findings]
    found += [f"no {category} was checked" for category in needed if not report.checked[category]]
    return found + [f"too few checked: {report.unchecked}" for each in needed if report.share_checked(each) < 0.9]


def main():
    failed = False
    for model, kinds in PARALLELISM.items():
        if model == "llama" and not importlib.util.find_spec("transformers"):
            print("llama: not run, since transformers is not installed")
            continue
        for parallel, dtype in itertools.product(kinds, ("float32", "bfloat16")):
            report = train(model, parallel, dtype, steps=5)
            found = faults(report, parallel)
            failed |= bool(found)
            counts = f"{report.checked['op']:>5} ops checked ({report.share_checked():.1%})"
            print(f"{model:<12}{parallel:<9}{dtype:<9}{counts}  {'; '.join(found) or 'no findings'}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
