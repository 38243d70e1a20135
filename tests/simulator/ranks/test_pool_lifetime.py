"""The pool in a script of its own: how it starts, and that nothing outlives the script."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

SCRIPT = """
import json, os, subprocess, sys, xml.dom.minidom
from refshard_sim.ranks import Pool

def start_a_child():
    assert xml.dom.minidom.parseString("<a/>")
    return [os.getpid(), os.getppid(), subprocess.Popen(["sleep", "600"]).pid]

def spin():
    open(sys_argv + os.environ["RANK"], "w").close()
    while True:
        pass

sys_argv = sys.argv[1]
pool = Pool(2)
pids = pool.run(start_a_child).unwrap()
assert "torch" not in sys.modules
print(json.dumps(sum(pids, [])), flush=True)
pool.run(spin, timeout=600)
"""


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_busy_ranks_of_a_piped_unguarded_script_end_with_it(ending, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with subprocess.Popen(
        [sys.executable, "-", tmp_path / "spinning"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        parent.stdin.write(SCRIPT)
        parent.stdin.close()
        pids = json.loads(parent.stdout.readline())
        started = eventually((tmp_path / "spinning1").exists) and all(map(is_alive, pids))
        parent.send_signal(ending)
    assert started and eventually(lambda: not any(map(is_alive, pids)))
    assert not list(scratch.glob("refshard-*"))
