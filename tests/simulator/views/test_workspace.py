"""Views over their lifetime: side by side, kept at a step, and cleared away."""

import os
import signal
import site
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from refshard_sim.ranks.script import Job, run_job
from refshard_sim.views import Workspace
from refshard_sim.views.caches import shared_caches


def test_two_runs_at_once_do_not_see_each_other(disk, means):
    disk.write(
        {
            "log": "real",
            "script.py": """
                import os, sys, time
                name, meeting = sys.argv[1:]
                with open("log", "a") as log:
                    log.write(name)
                open(f"{meeting}/{name}", "w").close()
                while not {"left", "right"} <= set(os.listdir(meeting)):
                    time.sleep(0.01)
                assert open("log").read() == "real" + name
                """,
        }
    )
    with Workspace() as workspace, ThreadPoolExecutor(2) as threads:
        views = {name: workspace.new_view("run") for name in ("left", "right")}
        jobs = [Job("script.py", (name, str(workspace.folder)), view=view) for name, view in views.items()]
        assert [result.describe_failures() for result in threads.map(run_job, jobs)] == ["", ""]


def test_a_run_starts_among_the_files_that_another_had_at_a_step(disk, means):
    disk.write({"log": "real\n", "old/a": "", "old/b": "", "stale/a": "", "later": ""})
    with Workspace() as workspace:
        first = workspace.new_view("first")
        disk.run(
            """
            import os, shutil, time, torch
            rank, optimizer = int(os.environ["RANK"]), torch.optim.SGD([torch.zeros(1)])
            if rank == 0:
                os.rename("old", "renamed"); os.remove("renamed/a"); shutil.rmtree("stale"); os.mkdir("stale")
            for step in (1, 2, 3):
                time.sleep(0.1 * rank)
                print(step, file=open("log" if rank else "own", "a"))
                optimizer.step()
            if rank == 0:
                os.remove("later")
            """,
            first,
            nproc=2,
            wrapper="tests.simulator.views.pausing:keep_view",
            options=2,
        )
        workspace.discard(first)
        assert not first.folder.exists()
        assert first.snapshot("step 3") is None
        for _ in range(2):
            printed = disk.run(
                """
                import glob, os
                print(*sorted(glob.glob("**", recursive=True)), *(open("log").read() + open("own").read()).split())
                os.remove("own")
                """,
                workspace.new_view("resumed", start_from=first.snapshot("step 2")),
            )
            assert printed == "later log own renamed renamed/b script.py stale real 1 2 1 2\n"


def test_keep_saves_a_run_that_failed(disk, tmp_path):
    with pytest.raises(AssertionError, match="ZeroDivisionError"), Workspace(tmp_path / "kept") as workspace:
        view = workspace.new_view("run")
        try:
            disk.run("open('note', 'w').write('so far'); 1 / 0", view)
        finally:
            workspace.discard(view)
    assert Path(f"{tmp_path}/kept/run/files{disk.work}/note").read_text() == "so far"


_WAITS = """
import time
from refshard.errors import UnavailableError
from refshard_sim.views import Workspace
try:
    with Workspace() as workspace:
        print(*workspace.new_view("run").scratch, flush=True)
        time.sleep(60)
except UnavailableError as error:
    print(error)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_scratch_folders_go_on_a_signal_or_else_with_the_next_run(number, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    (tmp_path / "refshard-notes").mkdir()
    default = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup the child would ignore it.
    with subprocess.Popen([sys.executable, "-c", _WAITS], stdout=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGHUP, default)
        folders = process.stdout.readline().split()
        with Workspace():
            assert all(map(os.path.exists, folders))
        process.send_signal(number)
        assert (number.name in process.stdout.read()) == (number != signal.SIGKILL)
    if number == signal.SIGKILL:
        assert os.path.exists(folders[0])
        with Workspace():
            pass
    assert not any(map(os.path.exists, folders))
    assert os.listdir(tmp_path) == ["refshard-notes"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE", "TORCH_", "TRITON", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home/.cache/huggingface/hub").mkdir(parents=True)
    return tmp_path / "home"


def test_caches_are_shared_and_what_lies_beside_them_is_not(disk, means, home, monkeypatch):
    (library := home / "site-packages").mkdir()
    (library / "installed.py").touch()
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(library)])
    (home / ".cache/huggingface/hub/escape").symlink_to(disk.work)
    disk.write({"helper.py": ""})
    cached = [".cache/huggingface/hub/models--a/blob", ".cache/torch/hub/checkpoints/a.pth", ".triton/cache/a/kernel"]
    private = [".cache/project/last.pt", ".cache/huggingface/token", ".cache/huggingface/hub/escape/out"]
    disk.run(
        f"""
        import pathlib, sys
        for name in {cached + private}:
            (pathlib.Path.home() / name).parent.mkdir(parents=True, exist_ok=True)
            (pathlib.Path.home() / name).write_text("made")
        sys.dont_write_bytecode, sys.pycache_prefix = False, None
        sys.path.append({str(library)!r})
        import helper, installed
        """
    )
    assert [name for name in cached + private if (home / name).exists()] == cached
    assert list(library.glob("__pycache__/installed.*.pyc"))


def test_a_cache_that_holds_the_users_own_files_is_not_shared(disk, home, monkeypatch):
    hub, outside = str(home / ".cache/huggingface/hub"), str(disk.outside)
    assert hub in shared_caches(["train.py"])
    assert hub not in shared_caches(["train.py", f"--out={hub}/mine"])
    assert hub not in shared_caches([f"{hub}/project/train.py"])
    monkeypatch.setenv("HF_HUB_CACHE", outside)
    (disk.outside / "models--org--name").mkdir()
    assert outside in shared_caches([])
    (disk.outside / "last.pt").touch()
    assert outside not in shared_caches([])
    monkeypatch.setenv("HF_HOME", outside)
    (disk.outside / "datasets/imdb").mkdir(parents=True)
    assert f"{outside}/datasets" not in shared_caches([])
    (disk.outside / "datasets/_data_datasets_imdb_plain_text.lock").touch()
    assert f"{outside}/datasets" in shared_caches([])
    monkeypatch.setenv("TRITON_CACHE_DIR", ".")
    assert str(disk.work) not in shared_caches([])
