"""What watching a script costs, and what warm ranks save a test suite.

Step costs are CPU time, summed over the ranks and the supervisor; wall time is printed beside it.
"""

import io
import os
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from refshard.text import format_bytes
from refshard_sim.ranks import Pool
from refshard_sim.watch import run_script
from tests.benchmarks.harness import format_seconds, report

TRAIN = Path(__file__).resolve().parents[2] / "examples/train.py"
RANKS, WARM_UP = 4, 2
STEPS = {
    "--parallel fsdp+tp --width 32 --tokens 8": 10,
    "--parallel sp --width 256 --tokens 64 --batch 4": 10,
    # The worst kind of step: large weights and little arithmetic, so that copying dominates.
    "--parallel tp --width 512 --tokens 4 --batch 4": 10,
}

# Runs the training script, and has every rank print its clocks and its memory after each step.
METERED = f"""
import os, runpy, time
from torch.optim.optimizer import register_optimizer_step_post_hook

def meter(*_):
    resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    os.write(1, f"meter {{os.environ['RANK']}} {{time.process_time()}} {{time.monotonic()}} {{resident}}\\n".encode())

hook = register_optimizer_step_post_hook(meter)
runpy.run_path({str(TRAIN)!r}, run_name="__main__")
hook.remove()
"""

SMALL_TEST = """
import pytest, torch, torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from refshard_sim.testing import assert_conforms, ranks

def body(rows):
    full = torch.arange(rows * 3.0).view(rows, 3)
    assert_conforms(distribute_tensor(full, init_device_mesh("cpu", (2, 2)), [Shard(0), Shard(0)]), full)

@pytest.mark.parametrize("rows", range(1, 101))
@ranks(4)
def test_warm(rows):
    body(rows)

def spawned(rank, rows, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4)
    body(rows)
    dist.barrier()
    dist.destroy_process_group()

@pytest.mark.parametrize("rows", range(1, 101))
def test_spawned(rows, tmp_path):
    torch.multiprocessing.spawn(spawned, (rows, tmp_path / "store"), nprocs=4)
"""
SPAWNED_SAMPLE = 9


class Meters(io.StringIO):
    """The script's output, with this process's own CPU time and memory as each of rank 0's steps ends."""

    def __init__(self):
        super().__init__()
        self.own = []

    def write(self, text):
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        self.own += [(time.process_time(), resident)] * text.count("meter 0 ")
        return super().write(text)


def meter_rows(output):
    """For each rank, (CPU time, wall time, resident bytes) after each step."""
    rows = re.findall(r"meter (\d+) (\S+) (\S+) (\d+)", output)
    return [[tuple(map(float, row[1:])) for row in rows if row[0] == str(rank)] for rank in range(RANKS)]


def per_step(series):
    return (series[-1] - series[WARM_UP - 1]) / (len(series) - WARM_UP)


def step_cost(output):
    by_rank = meter_rows(output)
    return sum(per_step([row[0] for row in rows]) for rows in by_rank), per_step([row[1] for row in by_rank[0]])


def run_plain(script, arguments):
    """On a pool's rank, whose process group is already there."""
    import torch.distributed as dist

    dist.init_process_group = dist.destroy_process_group = lambda *_: None
    sys.argv = [script, *arguments]
    runpy.run_path(script)


def run_watched(script, arguments):
    meters = Meters()
    result = run_script(script, arguments, nproc=RANKS, output=meters)
    assert result.finished and not result.findings and result.share_checked() >= 0.9, result
    return meters


def losses(output):
    return re.findall(r"loss (\S+), gradient norm (\S+),", output)


def bench_step(script, options, steps):
    arguments = [*options.split(), "--steps", str(steps)]
    with Pool(RANKS, timeout=600) as pool:
        outcome = pool.run(run_plain, str(script), arguments)
    outcome.unwrap()
    plain, meters = "".join(outcome.output), run_watched(script, arguments)
    assert losses(plain) == losses(meters.getvalue()), "watching changed the training"
    (plain_cpu, plain_wall), (cpu, wall) = step_cost(plain), step_cost(meters.getvalue())
    cpu += per_step([own for own, _ in meters.own])
    ratios = f"{cpu / plain_cpu:.1f}x (wall {wall / plain_wall:.1f}x)"
    figure = f"{format_seconds(cpu)} against {format_seconds(plain_cpu)}, {ratios}"
    report(options, figure, "at most 15x", cpu <= 15 * plain_cpu)


def bench_memory(script, steps=40):
    meters = run_watched(script, ["--parallel", "fsdp", "--batch", "16", "--steps", str(steps)])
    by_process = {
        "supervisor": [each for _, each in meters.own],
        "rank 0": [row[2] for row in meter_rows(meters.getvalue())[0]],
    }
    for name, resident in by_process.items():
        early, late = statistics.median(resident[steps // 4 : steps // 4 + 5]), statistics.median(resident[-5:])
        figure = f"{format_bytes(early)} at step {steps // 4}, {format_bytes(late)} at step {steps}"
        report(f"resident memory, {name}", figure, "within 1%", late <= 1.01 * early)


def bench_tests(directory):
    def seconds(*selection):
        start = time.perf_counter()
        command = [sys.executable, "-m", "pytest", "-q", *(f"test_small.py::{each}" for each in selection)]
        subprocess.run(
            command, cwd=directory, check=True, capture_output=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        )
        return time.perf_counter() - start

    (directory / "test_small.py").write_text(SMALL_TEST)
    warm = seconds("test_warm")
    one = seconds("test_spawned[1]")
    each = (seconds(*(f"test_spawned[{rows}]" for rows in range(1, SPAWNED_SAMPLE + 2))) - one) / SPAWNED_SAMPLE
    spawned = one + 99 * each
    estimate = f"{format_seconds(spawned)} (scaled from {SPAWNED_SAMPLE + 1} spawns)"
    figure = f"{format_seconds(warm)} against {estimate}, {spawned / warm:.0f}x"
    report("100 small @ranks(4) tests, wall time with start-up", figure, "20x", spawned >= 20 * warm)


def main():
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "metered.py")
        script.write_text(METERED)
        print("A watched training step against a plain one, on 4 ranks:")
        for options, steps in STEPS.items():
            bench_step(script, options, steps)
        bench_memory(script)
        bench_tests(Path(directory))


if __name__ == "__main__":
    main()
