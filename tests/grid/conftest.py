import pytest

from refshard.grid.file import read_grid
from refshard.grid.searching import search
from refshard.training.comparison import Comparison, TrainingFinding

FIVE_AXES = """\
version = 1
script = "train.py"

[axes]
ranks = [{}, { nproc = 2 }, { nproc = 4, args = "--tp 2" }]
accumulation = ["", "--accum 4"]
recompute = ["", "--recompute"]
offload = ["", { env = { OFFLOAD = 1 } }]
optimizer = ["", "--foreach", { args = "--fused", name = "fused" }]
"""


class Planted:
    """Stands in for `compare`. Each fault is the choices that it needs, with its kind of finding or `no-verdict`."""

    def __init__(self, grid, faults):
        self.grid, self.faults = grid, faults

    def compare(self, combination):
        chosen = self.grid.named(combination).items()
        kinds = [kind for needs, kind in self.faults if needs.items() <= chosen]
        if "no-verdict" in kinds:
            return Comparison(2, 1, inconclusive="the reference fails")
        kinds = ["error"] if "error" in kinds else kinds
        findings = [
            TrainingFinding(kind, "<b>.weight", 1, (0,), f"step 1: the {kind} differs", "factor", "") for kind in kinds
        ]
        return Comparison(2, 1, findings=findings)

    def command(self, combination):
        return f"refshard compare {self.grid.merged(combination)}"


@pytest.fixture
def grid_of(tmp_path):
    """Reads five axes and some more text, or else the bytes of a whole file."""

    def read(more="", whole=None):
        (path := tmp_path / "refshard.toml").write_bytes((FIVE_AXES + more).encode() if whole is None else whole)
        return read_grid(path)

    return read


@pytest.fixture
def searched(grid_of):
    def run(*faults, more="", **options):
        grid = grid_of(more)
        faults = [fault if isinstance(fault, tuple) else (fault, "gradient") for fault in faults]
        return search(grid, Planted(grid, faults), **options)

    return run
