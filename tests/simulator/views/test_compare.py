"""`compare` on scripts that save, rotate, append, delete and resume."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from refshard.errors import InputError, UnavailableError
from refshard_sim.testing import assert_trains_alike
from refshard_sim.watch import compare_script

TRAINER = """
import glob, os, shutil, sys
import torch, torch.distributed as dist
from safetensors.torch import save_file

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = (torch.randn(8, size).chunk(world)[rank] for size in (4, 2))
start = 0
{before}
dist.barrier()
for step in range(start, 6):
    torch.nn.functional.mse_loss(model(x), y).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        # A run that resumed from another's files would skip the steps that are wrong.
        parameter.grad /= 1 if "--wrong" in sys.argv and not start else world
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
{after}
    dist.barrier()
"""
RESUME = """
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    start = saved["step"]
"""
SAVE_ROTATE_APPEND_DELETE = """
torch.save({"model": model.state_dict(), "step": step + 1}, "last.tmp")
os.replace("last.tmp", "last.pt")
torch.save(model.state_dict(), "out/best.pt")
save_file(model.state_dict(), os.path.abspath("../outside/model.safetensors"))
os.makedirs(f"out/step-{100 + step}")
for old in sorted(glob.glob("out/step-*"))[:-2]:
    shutil.rmtree(old)
print(step, file=open("train.log", "a"))
assert open("train.log").read().count("\\n") == 5001 + step
if step == 0:
    os.rename("../outside/run", "../outside/run.old")
    os.remove("../outside/run.old/lock")
"""


def trainer(before="", after="pass"):
    return TRAINER.replace("{before}", before).replace("{after}", textwrap.indent(after, " " * 8))


@pytest.fixture
def project(disk):
    real = ["out/best.pt", "out/step-001/w", "out/step-002/w", "../outside/model.safetensors", "../outside/run/lock"]
    disk.write(dict.fromkeys(real, "a week of training"))
    disk.write({"train.log": "real\n" * 5000, "train.py": trainer(RESUME, SAVE_ROTATE_APPEND_DELETE)})
    return disk


@pytest.mark.parametrize(("args", "status"), [([], 0), (["--wrong"], 1)])
def test_nothing_changes_and_the_verdict_is_right(project, means, args, status):
    before = project.state()
    assert compare_script("train.py", args, nproc=2, steps=3).exit_status == status
    assert project.state() == before


def test_keep_saves_each_runs_files_and_record(project, means, cli, tmp_path):
    before, kept = project.state(), tmp_path / "kept"
    assert cli("compare", "--nproc=2", "--steps=3", "--keep", kept, "train.py").status == 0
    assert project.state() == before
    run = next(folder for folder in sorted(kept.iterdir()) if (folder / "record/rank-00001").exists())
    changes = json.loads((run / "changes.json").read_text())
    assert {str(project.work / "last.pt"), str(project.outside / "model.safetensors")} <= set(changes["written"])
    assert {str(project.work / "out/step-001"), str(project.outside / "run.old/lock")} <= set(changes["removed"])
    assert changes["moved"] == {str(project.outside / "run.old"): str(project.outside / "run")}
    assert Path(f"{run}/files{project.work}/train.log").read_text().startswith("real\n" * 5000 + "0\n1\n")


@pytest.mark.parametrize("keep", ["out", "train.log", "train.log/kept"])
def test_keep_overwrites_nothing(project, keep):
    before = project.state()
    with pytest.raises(InputError, match="Cannot keep the runs"):
        compare_script("train.py", nproc=2, steps=3, keep=keep)
    assert project.state() == before


def test_a_writer_that_is_stopped_on_the_ranks_alone_is_no_finding(disk, without_namespaces):
    disk.write({"train.py": trainer(after="if world > 1: os.mkfifo('pipe'); open('pipe')")})
    with pytest.raises(UnavailableError, match=str(disk.work / "pipe")):
        compare_script("train.py", nproc=2, steps=3)


def test_a_function_has_views_too(disk):
    def train():
        import torch

        if torch.distributed.get_rank() == 0:
            os.remove("precious")
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        x = torch.randn(8, 4).chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()]
        model = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(4):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    disk.write({"precious": "real"})
    assert_trains_alike(train, nproc=2, steps=3)
    assert (disk.work / "precious").read_text() == "real"


@pytest.mark.long
def test_a_jittered_record_under_torchrun_writes_only_its_record(project, monkeypatch, tmp_path):
    """Rank 1 must see what rank 0 wrote. The record goes in the script's own output folder."""
    script = (project.work / "train.py").read_text() + "    assert os.path.exists('last.pt')\n"
    project.write({"train.py": script})
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    before = project.state()
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "refshard"]
    command = [*launch, "record", "--jitter", "--steps=3", "--out=out", "train.py"]
    subprocess.run(command, check=True)
    after = project.state()
    assert {path for path in before if before[path] != after.get(path)} == {project.work / "out"}
    new = {path.relative_to(project.work).parts[:2] for path in after.keys() - before.keys()}
    assert new == {("out", "rank-00000"), ("out", "rank-00001")}
    assert (project.work / "out/rank-00001/header.json").exists()
    assert not list(scratch.glob("refshard-*"))


def test_run_and_a_plain_record_write_for_real(disk, cli):
    disk.write({"script.py": "import sys; open(sys.argv[1], 'w').close()"})
    assert cli("run", "--nproc=1", "script.py", "by-run").status == 0
    assert cli("run", "--nproc=1", "-m", "refshard", "record", "--out=record", "script.py", "by-record").status == 0
    assert {"by-run", "by-record"} <= set(os.listdir())
