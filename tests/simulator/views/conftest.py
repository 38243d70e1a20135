import functools
import hashlib
import io
import os
import subprocess
import textwrap
from pathlib import Path

import pytest

from refshard_sim.ranks.processes import fork_server
from refshard_sim.ranks.script import Job, run_job
from refshard_sim.views import Workspace
from tests.simulator.views.denial import NAMESPACES, denying

_DENIED_SEED = "4242"


@functools.cache
def _may_mount():
    return subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0


@pytest.fixture
def without_namespaces(monkeypatch):
    """A hash seed of its own gives a fork server of its own, whose ranks are denied namespaces by the kernel."""
    monkeypatch.setenv("PYTHONHASHSEED", _DENIED_SEED)
    denying(NAMESPACES, fork_server)


@pytest.fixture(params=["with-namespaces", "without-namespaces"])
def means(request):
    if request.param == "without-namespaces":
        request.getfixturevalue("without_namespaces")
    elif not _may_mount():
        pytest.skip("this process may not mount")
    return request.param


class Disk:
    """A working folder, and one outside it."""

    def __init__(self, root):
        self.root, self.work, self.outside = root, root / "work", root / "outside"
        self.work.mkdir()
        self.outside.mkdir()

    def write(self, files):
        for name, text in files.items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_text(textwrap.dedent(text))

    def state(self):
        """All that a user could see change."""
        paths = [Path(folder, name) for folder, folders, files in os.walk(self.root) for name in folders + files]
        return {path: (_digest(path), path.lstat().st_mode, path.lstat().st_mtime_ns) for path in paths}

    def run(self, code, view=None, nproc=1, args=(), **job):
        """What a script prints in a view. It must end well, and leave the files as they were."""
        self.write({"script.py": code})
        before, printed = self.state(), io.StringIO()
        try:
            with Workspace() as workspace:
                job = Job("script.py", args, nproc, device="cpu", view=view or workspace.new_view("run"), **job)
                result = run_job(job, output=printed, timeout=60)
        finally:
            assert self.state() == before
        assert result.ok, result.describe_failures() + printed.getvalue()
        return printed.getvalue()


def _digest(path):
    if path.is_symlink():
        return os.readlink(path)
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


@pytest.fixture
def disk(tmp_path, monkeypatch):
    (tmp_path / "disk").mkdir()
    disk = Disk(tmp_path / "disk")
    monkeypatch.chdir(disk.work)
    return disk
