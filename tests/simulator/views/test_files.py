"""What a script sees in a view: all that it would see on the disk, which stays as it was."""

import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from refshard.errors import UnavailableError
from refshard_sim.ranks.script import Job, run_job
from refshard_sim.views import Workspace
from tests.simulator.views import random_calls


def test_random_calls_return_what_they_do_on_the_disk(disk, means, tmp_path):
    for seed in range(40):
        random_calls.populate(disk.work / str(seed), random.Random(seed))
    copy = shutil.copytree(disk.work, tmp_path / "copy", symlinks=True)
    args = ("40",)
    expected = subprocess.run([sys.executable, random_calls.__file__, *args], cwd=copy, capture_output=True, text=True)
    assert expected.returncode == 0
    printed = disk.run(Path(random_calls.__file__).read_text(), args=args)
    assert (
        next(
            (
                pair
                for pair in zip(printed.splitlines(), expected.stdout.splitlines(), strict=True)
                if len(set(pair)) > 1
            ),
            None,
        )
        is None
    )


def test_writers_in_any_language_and_process_are_private(disk, means):
    disk.write({"old/last.pt": "real", "log": "real\n", "gone": "real", "../outside/far": "real"})
    (disk.work / "link").symlink_to(disk.outside)
    disk.run(
        """
        import ctypes, glob, os, pathlib, sqlite3, subprocess, sys
        import numpy as np, safetensors.torch, torch, torch.distributed.checkpoint as dcp

        ones = torch.ones(3)
        torch.save(ones, "old/last.pt")
        assert torch.load("old/last.pt", mmap=True).sum() == 3
        safetensors.torch.save_file({"w": ones}, "link/far")
        assert safetensors.torch.load_file(os.path.abspath("../outside/far"))["w"].sum() == 3
        dcp.save({"w": ones}, checkpoint_id="old/dcp")
        dcp.load(loaded := {"w": torch.zeros(3)}, checkpoint_id="old/dcp")
        assert loaded["w"].sum() == 3
        np.save("array", np.arange(3))
        np.load("array.npy", mmap_mode="r+")[0] = 7
        assert np.load("array.npy").sum() == 10
        with sqlite3.connect("runs.db") as database:
            database.executescript("pragma journal_mode=wal; create table t(x); insert into t values (5)")
        assert sqlite3.connect("runs.db").execute("select x from t").fetchone() == (5,)
        assert ctypes.CDLL(None).unlink(b"gone") == 0 and not os.path.exists("gone")

        shell = "echo more >> log; cp -a old new; rm -r old; cd new; mkdir in; cd in; pwd -P > ../../where; ls .. >&2"
        listed = subprocess.run(["sh", "-ec", shell], check=True, stderr=subprocess.PIPE, text=True).stderr
        assert listed.split() == ["dcp", "in", "last.pt"]
        assert pathlib.Path("log").read_text() == "real\\nmore\\n"
        assert open("where").read().strip() == os.path.abspath("new/in")
        assert glob.glob("*/last.pt") == ["new/last.pt"]
        subprocess.run([sys.executable, "-c", "open('child', 'w')"], cwd="new", check=True)
        assert os.path.exists("new/child")
        open("/proc/self/cwd/log", "w").close()
        assert os.path.getsize("log") == 0
        """
    )


def test_ranks_and_their_workers_share_one_view(disk, means):
    printed = disk.run(
        """
        import os, torch, torch.distributed as dist

        class Logged(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index):
                open(f"out/{os.environ['RANK']}-{index}", "x").close()
                return torch.full((4,), index)

        dist.init_process_group("gloo")
        os.makedirs("out", exist_ok=True)
        assert sum(torch.utils.data.DataLoader(Logged(), num_workers=2)).sum() == 4
        dist.barrier()
        with open("/dev/stdout", "a") as output:
            print(*sorted(os.listdir("out")), file=output)
        """,
        nproc=2,
    )
    assert printed.splitlines() == ["0-0 0-1 1-0 1-1"] * 2


def test_a_large_folder_is_listed_in_its_own_order_and_can_be_emptied_while_it_is_read(disk, means):
    disk.write({f"many/{'x' * 60}{number}": "" for number in range(1200)})
    disk.run(
        """
        import os
        real = os.listdir("many")
        open("many/new", "w").close()
        next(os.scandir("many"))
        assert [name for name in os.listdir("many") if name != "new"] == real
        for entry in os.scandir("many"):
            os.remove(entry)
        os.rmdir("many")
        """
    )


def test_reading_renaming_or_replacing_a_terabyte_copies_nothing(disk, means):
    with tempfile.TemporaryDirectory() as folder, Workspace() as workspace:
        Path(folder, "data").mkdir()
        with open(f"{folder}/data/huge", "wb") as file:
            file.write(os.urandom(2**22))
            file.truncate(2**40)
        view = workspace.new_view("run")
        disk.run(
            f"""
            import os
            os.chdir({folder!r})
            os.rename("data", "moved")
            assert os.path.getsize("moved/huge") == 2**40 and len(open("moved/huge", "rb").read(9)) == 9
            open("moved/huge", "w").close()
            """,
            view,
        )
        assert os.path.getsize(f"{folder}/data/huge") == 2**40
        assert sum(path.lstat().st_blocks * 512 for path in view.folder.rglob("*")) < 2**20


def test_shared_memory_and_the_temporary_folder_are_private_too(disk, means):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as in_memory, tempfile.NamedTemporaryFile() as temporary:
        names = [in_memory.name, temporary.name]
        disk.run(f"import os\nfor name in {names}: open(name, 'w').write('x'); os.rename(name, name + '-moved')")
        assert [os.path.getsize(name) for name in names] == [0, 0]
        segment = f"/dev/shm/torch_{os.getpid()}_1_1"
        disk.run(f"open({segment!r}, 'x')")
        assert not os.path.exists(segment)
        assert not any(os.path.lexists(name + "-moved") for name in names)


def test_sockets_work_and_leave_nothing_behind(disk, means):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/server")
        server.listen()
        printed = disk.run(
            f"""
            import os, socket, subprocess, tempfile
            socket.socket(socket.AF_UNIX).connect({f"{folder}/server"!r})
            own = tempfile.mkdtemp()
            for path in (own + "/socket", own + ".socket"):
                (server := socket.socket(socket.AF_UNIX)).bind(path)
                server.listen()
                socket.socket(socket.AF_UNIX).connect(path)
            with open(own + "/program", "w") as file:
                file.write("#!/bin/sh\\n")
            os.chmod(own + "/program", 0o700)
            subprocess.run(own + "/program", check=True)
            print(own)
            """
        )
    assert not os.path.lexists(printed.strip())
    assert not os.path.lexists(printed.strip() + ".socket")


@pytest.mark.parametrize(
    "call",
    [
        "socket.socket(socket.AF_UNIX).bind('made')",
        "os.mkfifo('made'); open('made', 'w')",
        "shutil.copy(shutil.which('true'), 'made'); subprocess.run('./made')",
    ],
)
def test_what_cannot_be_kept_private_stops_the_run_though_the_script_would_catch_it(disk, without_namespaces, call):
    with pytest.raises(UnavailableError, match=str(disk.work / "made")):
        disk.run(f"import os, shutil, socket, subprocess\ntry: {call}\nexcept BaseException: pass")


def test_a_child_that_ends_does_not_interrupt_a_file_call(disk, without_namespaces):
    disk.run(
        """
        import os, signal, time
        signal.signal(signal.SIGCHLD, lambda *_: None)
        if not os.fork():
            while True:
                os.kill(os.getppid(), signal.SIGCHLD)
                time.sleep(0.0001)
        for _ in range(2000):
            os.stat("script.py")
        """
    )


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("import os; os.abort()", "crash", "SIGABRT"),
        ("import posix; posix._exit(3)", "crash", "status 3"),
        ("import ctypes; ctypes.PyDLL(None).sleep(100)", "hang", "no rank made progress"),
    ],
)
def test_a_rank_under_a_supervisor_ends_as_any_other(disk, without_namespaces, code, kind, message):
    disk.write({"script.py": code})
    with Workspace() as workspace:
        job = Job("script.py", device="cpu", view=workspace.new_view("run"))
        (ending,) = run_job(job, timeout=3 if kind == "hang" else 60).endings
    assert (ending.kind, message in ending.message) == (kind, True)
    assert kind != "hang" or str(ending.site) == "script.py:1"
