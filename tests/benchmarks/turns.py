"""A watched step of this checkout against one of another: `python -m tests.benchmarks.turns OTHER_CHECKOUT`.

A shared machine's speed drifts by a fifth within seconds. So both train at once, and hand over every few steps: only
one computes at a time, and both meet the same drift.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from refshard_sim.watch import run_script
from tests.benchmarks.bench_watch import METERED, RANKS, Meters, per_step, step_cost
from tests.benchmarks.harness import format_seconds, report

ROOT = Path(__file__).parents[2]
ROUNDS = 5
STEPS = {
    "--parallel ddp --device cuda": 100,
    "--parallel fsdp --device cuda": 10,
    "--parallel fsdp+tp --device cuda": 10,
    "--parallel ddp": 100,
    "--parallel fsdp+tp": 10,
}
TURNS = 10

# Each rank waits on a pipe of its own for the other run's rank of that number. The last wait keeps the run that ends
# first from shutting down during the other's steps.
TAKING_TURNS = """
import itertools, os
from torch.optim.optimizer import register_optimizer_step_post_hook

mine, theirs = (os.open(f"{folder}/{{run}}-{{os.environ['RANK']}}", os.O_RDWR) for run in ({side}, 1 - {side}))
steps = itertools.count()

def hand_over(*_):
    step = next(steps)
    if step % {length} == 0:
        if step or {side}:
            os.write(theirs, b".")
        os.read(mine, 1)

register_optimizer_step_post_hook(hand_over)
{metered}
if not {side}:
    os.write(theirs, b".")
"""


def watch(script, arguments):
    """Print the CPU time of a step, under whichever refshard is first on the path."""
    meters = Meters()
    result = run_script(script, arguments, nproc=RANKS, output=meters)
    assert result.finished and not result.findings, result
    print(step_cost(meters.getvalue())[0] + per_step([own for own, _ in meters.own]))


def one_round(checkouts, options, steps):
    with tempfile.TemporaryDirectory() as folder:
        for name in (f"{side}-{rank}" for side in (0, 1) for rank in range(RANKS)):
            os.mkfifo(Path(folder, name))
        Path(folder, "tests").symlink_to(ROOT / "tests")  # Found before the other checkout's own.
        runs = []
        for side, checkout in enumerate(checkouts):
            script = Path(folder, f"side{side}.py")
            script.write_text(TAKING_TURNS.format(folder=folder, side=side, length=steps // TURNS, metered=METERED))
            variables = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'simulator'}"}
            command = [sys.executable, "-m", __spec__.name, script, *options.split(), "--steps", str(steps + 1)]
            runs.append(subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE))
        return [float(run.communicate()[0]) for run in runs]


def main(other):
    for options, steps in STEPS.items():
        rounds = [one_round((other, ROOT), options, steps) for _ in range(ROUNDS)]
        theirs, ours = (format_seconds(statistics.median(times)) for times in zip(*rounds))
        ratios = sorted(ours / theirs for theirs, ours in rounds)
        figure = f"{ours} against {theirs}, {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        report(options, figure, "at most 1.5x", ratios[-1] <= 1.5)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        watch(sys.argv[1], sys.argv[2:])
    else:
        main(Path(sys.argv[1]).resolve())
