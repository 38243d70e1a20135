"""Views for a user who is not root, on machines that allow more or less."""

import functools
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.simulator.views import unprivileged
from tests.simulator.views.conftest import Disk
from tests.simulator.views.denial import NAMESPACES, denying

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

SECCOMP_ONLY, NAMESPACES_ONLY = NAMESPACES, ("seccomp",)


@pytest.fixture
def team():
    """The user's folder lies in one of root's, and holds a colleague's file that anyone may write to."""
    with tempfile.TemporaryDirectory() as folder:
        disk = Disk(Path(folder))
        disk.write({"log": "real", "old/w": "real", "frozen": "real", "record/kept": "", "../outside/root's": "real"})
        disk.root.chmod(0o755)
        for path in (disk.work, *disk.work.rglob("*")):
            os.chown(path, unprivileged.USER, unprivileged.USER)
        disk.write({"colleague's": "real"})
        (disk.work / "colleague's").chmod(0o666)
        (disk.work / "frozen").chmod(0o444)
        yield disk


def run(disk, denied, code, before=()):
    if denied == NAMESPACES_ONLY:
        as_user = {"user": unprivileged.USER, "capture_output": True}
        if subprocess.run(["unshare", "--user", "--mount", "true"], **as_user).returncode:
            pytest.skip("users may not make namespaces")
    state = disk.state()
    command = [*before, sys.executable, unprivileged.__file__, textwrap.dedent(code)]
    start = functools.partial(subprocess.run, cwd=disk.work, capture_output=True, text=True, timeout=60)
    result = denying(denied, start, command)
    assert {path: facts for path, facts in disk.state().items() if path.name != "kept"} == {
        path: facts for path, facts in state.items() if path.name != "kept"
    }
    return result


SHARING = """
import time
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)

if rank == 0:
    assert os.system("echo -n more >> log") == 0
    os.rename("old", "new")
    Path("/tmp/staged-by-a-test").write_text("made")
    os.replace("/tmp/staged-by-a-test", "made")
    wait_for("seen")
else:
    wait_for("made")
    assert (Path("log").read_text(), os.listdir("new"), os.path.exists("old")) == ("realmore", ["w"], False)
    assert os.geteuid() == os.stat("made").st_uid == 4321
    for name in ("frozen", "../outside/root's"):
        assert os.system(f'echo 2> /dev/null > "{name}"') != 0
        try:
            open(name, "w")
        except PermissionError:
            continue
        raise AssertionError(name)
    Path("record/kept").write_text("recorded")
    Path("seen").touch()
"""


@pytest.mark.parametrize("denied", [(), SECCOMP_ONLY, NAMESPACES_ONLY])
def test_ranks_share_a_view_in_which_the_user_has_their_own_rights(team, denied):
    result = run(team, denied, SHARING)
    assert (result.returncode, result.stderr) == (0, "")
    assert (team.work / "record/kept").read_text() == "recorded"


@pytest.mark.parametrize(("denied", "status"), [((), 0), (NAMESPACES_ONLY, 2)])
def test_a_colleagues_file_is_written_privately_or_else_named(team, denied, status):
    result = run(team, denied, """try: open("colleague's", "a")\nexcept OSError: os._exit(1)""")
    assert result.returncode == status
    assert (str(team.work / "colleague's") in result.stderr) == bool(status)


@pytest.mark.parametrize("denied", [(), NAMESPACES_ONLY])
def test_a_mount_inside_the_working_folder_is_read_and_covered(team, denied):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("this process may not mount")
    mounted = ["unshare", "--mount", "sh", "-ec", 'mount --bind old ../outside; mount --bind old old; exec "$@"', "sh"]
    code = """
        for name in ("log", "old/w", "../outside/w"):
            assert Path(name).read_text().startswith("real")
            open(name, "a").write("more")
        Path(f"new-{rank}").touch()
        """
    result = run(team, denied, code, mounted)
    assert (result.returncode, result.stderr) == (0, "")


def test_nothing_runs_where_nothing_can_guard_the_files(team):
    result = run(team, (*NAMESPACES, "seccomp"), "open('log', 'w')")
    assert result.returncode == 2
    assert "Cannot keep the script away from your files" in result.stderr
