"""`python -m tests.training.resume_sweep [WORD ...]`: resume faults of our own, on the same and on other ranks."""

import sys
from pathlib import Path
from typing import NamedTuple

from refshard.training.wording import describe
from refshard_sim.watch import compare_script

SCRIPT = Path(__file__).parents[1] / "simulator/watch/compare/scripts/resumes.py"
UNLOADED, UNSAVED = "was not loaded", "missing from the checkpoint"


class Case(NamedTuple):
    cause: str | None = None
    """Of the first finding. `pass` and `no-verdict` have none."""
    words: str = ""
    ranks: tuple[int, ...] = (2, 1)
    """Those on which two ranks resume."""
    in_ci: int = 0
    """The ranks on which the tests resume it, if they do."""


CASES = {
    "": Case("pass"),
    "norm best-first": Case("pass", "interrupted in step 4", (2,), in_ci=2),
    "dcp": Case("pass", ranks=(2, 1, 4), in_ci=1),
    "weights-unloaded": Case("weights", UNLOADED),
    "dcp weights-unloaded": Case("weights", UNLOADED, (2, 4)),
    "weights-rounded": Case("weights", "right to 16 bits"),
    "average-unloaded": Case("weights", "average.0.weight", in_ci=1),
    "moments-unsaved": Case("optimizer-state", UNSAVED),
    "schedule-unloaded": Case("settings", "its lr is"),
    "scaler-unloaded": Case("settings", "the loss scale"),
    "counter-unloaded": Case("settings", "other state that is not restored", in_ci=2),
    "ends-early": Case("settings", "ends after step 5"),
    "skips": Case("data", "step 4 is skipped"),
    "repeats": Case("data", "step 3 is repeated"),
    "data-restarts": Case("data", "had in step 1"),
    "generators-unsaved": Case("random", UNSAVED, (2,)),
    "generator-of-rank-0": Case("random", "each rank's own", (2,), in_ci=2),
    "unseeded": Case("no-verdict", "does not repeat itself", (2,)),
    "saves-last": Case("no-verdict", "save sooner", (2,), in_ci=2),
}


def check(flags, nproc):
    """The report, if it is not as expected."""
    case = CASES[flags]
    comparison = compare_script(SCRIPT, flags.split(), nproc=2, resume_args=["resume"], resume_nproc=nproc)
    found = [finding.cause for finding in comparison.findings] or ["no-verdict" if comparison.inconclusive else "pass"]
    report = "\n".join(describe(comparison))
    is_expected = found[0] == case.cause and case.words in report and not comparison.warnings
    return None if is_expected else report


def main():
    failures = 0
    for flags, case in CASES.items():
        for nproc in case.ranks if not sys.argv[1:] or any(word in flags for word in sys.argv[1:]) else ():
            report = check(flags, nproc)
            failures += report is not None
            print(f"{flags or 'right'}, on {nproc}: {'NOT AS EXPECTED' if report else case.cause}", flush=True)
            print(report or "", end="\n" * bool(report), flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
