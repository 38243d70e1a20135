"""`make training-sweep`: thousands of cases of the area `training`, on the installed torch.

What each case showed is saved, and is held to the ledger as it is now. So after a new entry, a run repeats only the
cases that are still unexplained. After a change to the area itself, delete the folder.
"""

import argparse
import pickle
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from refshard_sim.conformance.area import run_case
from refshard_sim.conformance.areas import TRAINING, get_area
from refshard_sim.conformance.check import Check
from refshard_sim.conformance.runner import installed_release
from refshard_sim.conformance.worlds import Worlds
from tests.simulator.conformance.faults import default_cases

CASES_PER_SEED = 100
WORLDS = ((4,), (2, 3), (4,), (2, 4), (6,), (4,), (2, 3), (4,), (2, 4), (4, 8))
"""Each seed takes the next. A case costs in proportion to its ranks."""


def restored(case, saved, worlds):
    area, release = get_area(TRAINING), installed_release()
    check = Check(worlds, area.world_size(case), release, area.defects(case, release), case)
    check.mismatches, check.refused, check.unchecked = saved
    return check


def run_seed(seed, folder):
    path, tally = folder / f"{seed}.pickle", Counter()
    saved = pickle.loads(path.read_bytes()) if path.exists() else {}
    with Worlds() as worlds:
        for case in dict.fromkeys(default_cases(TRAINING, WORLDS[seed % len(WORLDS)], seed)):
            check = restored(case, saved[case], worlds) if case in saved else None
            if check is None or check.unexcused:
                check = run_case(get_area(TRAINING), case, worlds, installed_release())
                saved[case] = check.mismatches, check.refused, check.unchecked
                path.write_bytes(pickle.dumps(saved))
            tally["refused" if check.refused else check.verdict] += 1
            tally.update({f"not checked: {what.partition(',')[0]}" for what in check.unchecked})
            tally.update({f"met {defect.id}" for each in check.mismatches for defect in check.excuses(each)})
            if check.unexcused:
                print(f"seed {seed}: {case}\n  {check.unexcused[0].message.splitlines()[0]}", flush=True)
    return tally


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.training_sweep", description=__doc__)
    parser.add_argument("--seeds", type=int, default=30, help=f"each has {CASES_PER_SEED} cases")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=Path(f"build/training-{installed_release().name}"))
    options = parser.parse_args(argv)
    options.folder.mkdir(parents=True, exist_ok=True)
    seeds = range(options.first, options.first + options.seeds)
    with ProcessPoolExecutor(options.jobs) as processes:
        tally = sum(processes.map(run_seed, seeds, [options.folder] * len(seeds)), Counter())
    print(*(f"{count:6,} {what}" for what, count in sorted(tally.items())), sep="\n")
    return int(tally["diverged"] > 0)


if __name__ == "__main__":
    sys.exit(main())
