"""What `refshard compare` costs: for a small script, and for a large one beside its plain runs under torchrun.

Each is a whole command, with its start-up. CPU time and memory are those of all its processes together.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from refshard.text import format_bytes
from tests.benchmarks.harness import format_seconds, report

TRAIN = str(Path(__file__).parents[2] / "examples/train.py")
SMALL = ["--parallel fsdp+tp", *(f"--parallel {plan} --dtype bfloat16 --steps 20" for plan in ("ddp", "fsdp"))]
LARGE = "--parallel fsdp+tp --width 2048"
"""101 million parameters in float32, for three steps."""
PR_SET_CHILD_SUBREAPER = 36


class Cost(NamedTuple):
    cpu: float
    wall: float
    memory: int


def proportional_memory(pid):
    """The resident bytes of a process and all below it, with shared pages counted once."""
    with contextlib.suppress(OSError, IndexError):
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) * 1024
        children = [
            each for task in Path(f"/proc/{pid}/task").iterdir() for each in (task / "children").read_text().split()
        ]
        return own + sum(map(proportional_memory, children))
    return 0


def cost_of(*arguments):
    before, start, peak = sum(os.times()[2:4]), time.monotonic(), 0
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=sys.stderr, env=environment)
    while process.poll() is None:
        peak = max(peak, proportional_memory(process.pid))
        time.sleep(0.25)
    wall = time.monotonic() - start
    assert process.returncode == 0, arguments
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    return Cost(sum(os.times()[2:4]) - before, wall, peak)


def main():
    # Processes that outlive the command become ours, so that their time is counted.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    for options in SMALL:
        wall = cost_of("refshard", "compare", "--nproc", "2", TRAIN, *options.split()).wall
        report(f"compare on two ranks, {options}", format_seconds(wall), "under 20 s", wall < 20)
    script = [TRAIN, *LARGE.split()]
    plain = [cost_of("torch.distributed.run", "--standalone", f"--nproc-per-node={n}", *script) for n in (1, 4)]
    ours = cost_of("refshard", "compare", "--nproc", "4", *script)
    for clock in ("wall", "cpu"):
        own, both = getattr(ours, clock), sum(getattr(cost, clock) for cost in plain)
        figure = f"{format_seconds(own)} against {format_seconds(both)}, {own / both:.2f}x"
        report(f"compare, 101 million parameters: {clock} time", figure, "at most 2x", own <= 2 * both)
    figure = f"{format_bytes(ours.memory)}; torchrun on four ranks {format_bytes(plain[1].memory)}"
    report("compare, 101 million parameters: memory", figure, "under 8 GB", ours.memory < 8e9)


if __name__ == "__main__":
    main()
