"""What `refshard check` costs for 20 small combinations, beside launching each once with torchrun."""

import tempfile
from pathlib import Path

from refshard.grid.covering import plan
from refshard.grid.file import read_grid
from tests.benchmarks.bench_compare import cost_of
from tests.benchmarks.harness import format_seconds, report

SCRIPT = Path(__file__).parents[2] / "examples/settings.py"
GRID = f"""\
script = '{SCRIPT}'
exclude = [{{ ranks = 0, accumulation = 1, sharding = 1 }}]

[axes]
ranks = [{{}}, {{ nproc = 2 }}]
accumulation = ["", "--accum 4"]
sharding = ["", "--fsdp"]
optimizer = ["", "--adam foreach", "--adam fused"]
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "refshard.toml")).write_text(GRID)
        grid = read_grid(path)
        ours = cost_of("refshard", "check", "--all", str(path)).wall
    choices = [grid.merged(combination) for combination in plan(grid, is_exhaustive=True)]
    torchrun = "torch.distributed.run", "--standalone"
    plain = sum(cost_of(*torchrun, f"--nproc-per-node={one.nproc or 1}", SCRIPT, *one.args).wall for one in choices)
    report(f"check, {len(choices)} combinations of 20 steps", format_seconds(ours), "under 180 s", ours < 180)
    report("torchrun, each of those once", format_seconds(plain), "more than check", ours < plain)


if __name__ == "__main__":
    main()
