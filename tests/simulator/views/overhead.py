"""What a private view adds to a run, and to each file call: `python -m tests.simulator.views.overhead`."""

import io
import os
import statistics
import tempfile
import time
from pathlib import Path

from refshard_sim.ranks.processes import fork_server
from refshard_sim.ranks.script import Job, run_job
from refshard_sim.views import Workspace
from refshard_sim.views.linux import libc
from tests.simulator.views.denial import NAMESPACES, denying

_CALLS = """
import os, time
start = time.perf_counter()
for _ in range(500):
    os.stat(os.__file__)
print((time.perf_counter() - start) / 500)
"""
_DROP_CAPABILITY, _SYS_ADMIN = 24, 21


def _run(script, nproc, has_view):
    start, printed = time.perf_counter(), io.StringIO()
    with Workspace() as workspace:
        view = workspace.new_view("run") if has_view else None
        assert run_job(Job(script, nproc=nproc, device="cpu", view=view), output=printed).ok
    return time.perf_counter() - start, printed.getvalue()


def _server_that_may_not_mount():
    libc("prctl", _DROP_CAPABILITY, _SYS_ADMIN, 0, 0, 0)
    fork_server()


def main(folder):
    (empty := folder / "empty.py").touch()
    (calls := folder / "calls.py").write_text(_CALLS)
    means = {
        "no view": ((), fork_server),
        "overlay": ((), fork_server),
        "seccomp": (NAMESPACES, fork_server),
        "user namespace": (("seccomp",), _server_that_may_not_mount),
    }
    runs, stats = ({name: [] for name in means} for _ in range(2))
    for _ in range(21):  # In turns, so that a busy moment slows all alike.
        for seed, (name, (denied, start)) in enumerate(means.items()):
            os.environ["PYTHONHASHSEED"] = str(seed)
            denying(denied, start)
            runs[name].append(_run(str(empty), 2, name != "no view")[0])
            stats[name].append(float(_run(str(calls), 1, name != "no view")[1]))
    for name in means:
        seconds, call = statistics.median(runs[name]), statistics.median(stats[name])
        print(f"{name:15} {seconds * 1e3:4.0f} ms for a run of two ranks, {call * 1e6:5.1f} µs for a stat")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
