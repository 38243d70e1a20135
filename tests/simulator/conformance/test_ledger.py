"""Each ledger entry's pinned case fails on the installed torch just when the entry lists its release."""

import ast
import subprocess
import sys

import pytest

from refshard.defects import get_defect, ledger
from refshard_sim.conformance.areas import get_area
from refshard_sim.conformance.runner import installed_release
from refshard_sim.conformance.sweep import run_case


@pytest.mark.parametrize("defect", ledger(), ids=lambda defect: defect.id)
def test_the_pinned_case_fails_on_the_listed_releases(defect, worlds):
    release = installed_release()
    check = run_case(get_area(defect.area), defect.pinned, worlds, release)
    assert not check.unexcused
    assert any(defect in check.excuses(mismatch) for mismatch in check.mismatches) == (release.name in defect.releases)


@pytest.mark.parametrize("defect", ledger(), ids=lambda defect: defect.id)
def test_the_reproducer_imports_only_torch_and_the_standard_library(defect, cli):
    nodes = list(ast.walk(ast.parse(cli("defects", defect.id, "--reproducer").stdout)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"torch"}


def test_a_reproducer_runs_by_itself_and_shows_the_wrong_shard(tmp_path):
    defect = get_defect("unsorted-mesh-collective")
    (tmp_path / "repro.py").write_text(get_area(defect.area).script(defect.pinned, installed_release()))
    run = subprocess.run([sys.executable, "repro.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode != 0
    assert "expected ((2,), [1.0, 2.0]), got ((2,), [2.0, 1.0])" in run.stdout
