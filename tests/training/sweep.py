"""`make compare`: every planted fault must be named, and no right program may get a finding or a warning."""

import argparse
import functools
import re
import sys
import tempfile
from pathlib import Path

from refshard.training.wording import describe
from refshard_sim.watch import compare_script
from tests.training.planted import FAULTS, RIGHT

ROOT = Path(__file__).parents[2]
PRECISIONS = ("float32", "bfloat16", "float16", "mixed")
MODES = ("ddp", "fsdp", "hsdp", "tp", "sp", "fsdp+tp", "fsdp+sp")
PRELUDES = {
    "float32": "",
    "bfloat16": "import torch; torch.set_default_dtype(torch.bfloat16)\n",
    "mixed": "import torch; torch.autocast('cpu', torch.bfloat16, cache_enabled=False).__enter__()\n",
}


def compare_fixed(script, precision, seed):
    """The reported scripts have no options for these, so a copy is edited."""
    text = re.sub(r"manual_seed\((\d)", rf"manual_seed({100 * seed} + \1", script.read_text())
    if precision == "mixed":
        text = text.replace("torch.empty(4, 6, 8)", "torch.empty(4, 6, 8, dtype=torch.bfloat16)")
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, script.name)).write_text(PRELUDES[precision] + text)
        return compare_script(copy, ["--fixed"], nproc=int(re.search(r"# ranks: (\d+)", text)[1]))


def compare_example(mode, precision, seed):
    args = ["--parallel", mode, "--dtype", precision, "--seed", str(seed)]
    return compare_script(ROOT / "examples/train.py", args, nproc=4)


def right_programs(precision):
    yield from ((str(program), program.compare) for program in RIGHT)
    from_one_start = [each for each in RIGHT if not {"own-draws", "meta"} & set(each.variants.split())]
    yield from ((f"records/{program}", program.compare_records) for program in from_one_start)
    for script in sorted(ROOT.glob("tests/data/silent-bugs/*.py")):
        yield f"fixed/{script.stem}", functools.partial(compare_fixed, script)
    # Under FSDP the example's bfloat16 is mixed precision, and it has no other.
    for mode in MODES if precision != "mixed" else ():
        yield f"example/{mode}", functools.partial(compare_example, mode)


def check_right(name, compare, precision, seed):
    comparison = compare(precision, seed)
    used = max((each.error / each.allowance for each in comparison.measurements if each.allowance), default=0)
    resolution = f"{comparison.resolution.typical:.2g}" if comparison.resolution else "-"
    print(
        f"right {name} {precision} seed {seed}: exit {comparison.exit_status}, used {used:.2f}, resolution "
        f"{resolution}",
        *(warning.kind for warning in comparison.warnings),
    )
    # Two records cannot have their near ties tipped, so in a narrow type a ReLU can put them at the edge of the noise.
    may_be_at_the_edge = name.startswith("records/") and precision != "float32"
    is_at_the_edge = may_be_at_the_edge and "too close to call" in (comparison.inconclusive or "")
    return comparison, (comparison.exit_status == 0 and not comparison.warnings) or is_at_the_edge


def check_fault(program, precision):
    comparison = program.compare(precision)
    mistakes = program.mistakes_in(comparison)
    outcome = f"found, {comparison.findings[0].cause}" if comparison.findings else f"exit {comparison.exit_status}"
    print(f"fault {program} {precision}: {'; '.join(mistakes) or outcome}")
    return comparison, not mistakes


def check_ordinary(script, *args):
    """Scripts as people write them. Their first lines say what to expect, and `--fixed` mends a wrong one."""
    header = dict(re.findall(r"^# (ranks|expect|warnings): (.*)", script.read_text(), re.MULTILINE))
    comparison = compare_script(script, args, nproc=int(header["ranks"]))
    kinds = sorted({warning.kind for warning in comparison.warnings})
    print(f"ordinary {script.stem}", *args, f"exit {comparison.exit_status}", *kinds)
    expected, *warnings = ["pass"] if args else header["expect"].split()
    if expected == "fail":
        return comparison, comparison.exit_status == 1
    return comparison, (comparison.exit_status, kinds) == (0, warnings + header.get("warnings", "").split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the checks whose names have one of these")
    parser.add_argument("--seeds", type=int, nargs="*", default=range(5))
    parser.add_argument("--precisions", nargs="*", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument("--share", type=int, nargs=2, default=(1, 1), metavar=("I", "N"), help="every Nth from the Ith")
    options = parser.parse_args()
    checks = [
        (f"fault {program}", functools.partial(check_fault, program, precision))
        for precision in options.precisions
        if precision != "mixed"
        for program in FAULTS
    ]
    checks += [
        (f"right {name}", functools.partial(check_right, name, compare, precision, seed))
        for seed in options.seeds
        for precision in options.precisions
        if precision != "float16"  # These have no gradient scaler, and their optimizers' epsilon is 0 there.
        for name, compare in right_programs(precision)
    ]
    for script in sorted([*ROOT.glob("tests/data/ordinary/*.py"), *ROOT.glob("tests/data/defaults/*.py")]):
        for args in [(), ("--fixed",)] if "--fixed" in script.read_text() else [()]:
            checks.append((f"ordinary {script.stem}", functools.partial(check_ordinary, script, *args)))
    checks = [check for name, check in checks if not options.words or any(word in name for word in options.words)]
    checks, failures = checks[options.share[0] - 1 :: options.share[1]], 0
    for check in checks:
        comparison, is_good = check()
        failures += not is_good
        print("" if is_good else "".join(f"    {line}\n" for line in describe(comparison)), end="", flush=True)
    print(f"{len(checks)} checks, {failures} failed")
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
