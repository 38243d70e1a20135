"""`make reproducers`: runs the stand-alone script of every ledger entry that affects the installed torch.

Each must fail, and in its entry's way: with a wrong value, the entry's error, a crash or a hang. To spare each script
the import of torch, this process forks it, and it forks its ranks. `--spawn` starts them as a user would.
A script that needs GPUs gets the stand-in.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from refshard.defects import Failure, get_defect, ledger
from refshard_sim.conformance.areas import TRAINING, get_area
from refshard_sim.conformance.runner import installed_release
from refshard_sim.standin import variables_for_children

SECONDS = 300
FORKED_HANG_SECONDS = 20


@contextlib.contextmanager
def script_of(defect):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "repro.py")
        path.write_text(get_area(defect.area).script(defect.pinned, installed_release()))
        yield path


def needs_gpus(defect):
    return defect.area == TRAINING and defect.pinned.device == "cuda"


def run_reproducer(defect):
    """The exit status and output of `python repro.py`."""
    gpus = variables_for_children(defect.pinned.plan.world_size) if needs_gpus(defect) else {}
    with script_of(defect) as path:
        run = subprocess.run(
            [sys.executable, path],
            cwd=path.parent,
            env=os.environ | gpus,
            capture_output=True,
            text=True,
            timeout=SECONDS,
        )
    return run.returncode, run.stdout + run.stderr


def _forked_main(path):
    import torch

    os.setsid()
    log = os.open(path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    torch.multiprocessing.spawn = functools.partial(torch.multiprocessing.start_processes, start_method="fork")
    runpy.run_path(str(path), run_name="__main__")


def run_forked(defect):
    """As `run_reproducer`. The status is None if the script had to be stopped."""
    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.fsdp
    import torch.distributed.tensor.debug  # noqa: F401

    with script_of(defect) as path:
        process = multiprocessing.get_context("fork").Process(target=_forked_main, args=(path,))
        process.start()
        process.join(FORKED_HANG_SECONDS if defect.severity == "hang" else SECONDS)
        status = process.exitcode
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        return status, path.with_suffix(".log").read_text()


def failure_shown(defect, status, output):
    """How a script failed, if that is in one of its entry's ways."""
    kinds = set(defect.failures)
    if status == 0:
        return None
    if kinds - {Failure.ERROR, Failure.CRASH, Failure.HANG} and re.search(r"AssertionError: rank \d+: wrong", output):
        return "a wrong result"
    if Failure.ERROR in kinds and re.search(defect.error_pattern, output):
        return "its error"
    if Failure.CRASH in kinds and "terminated with signal" in output:
        return "a crash"
    # Once its peers have gone on to another collective, a waiting rank may lose them before it runs out of time.
    waited = status is None or re.search("Timed out|Connection (closed|reset)", output)
    return "a hang" if Failure.HANG in kinds and waited else None


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.reproducers", description=__doc__)
    parser.add_argument("ids", nargs="*", help="run only these entries")
    parser.add_argument("--spawn", action="store_true", help="start a new Python for each script and rank")
    options = parser.parse_args(argv)
    entries, bad = list(map(get_defect, options.ids)) or ledger(installed_release()), 0
    for defect in entries:
        status, output = (run_reproducer if options.spawn or needs_gpus(defect) else run_forked)(defect)
        shown = failure_shown(defect, status, output)
        bad += shown is None
        where = ", on the stand-in" if needs_gpus(defect) else ""
        print(f"{defect.id}{where}: {shown or f'NOT REPRODUCED, with status {status}'}", flush=True)
        if shown is None:
            print(output[-1000:])
    print(f"{len(entries) - bad} of {len(entries)} reproducers fail as their entries say.")
    return int(bad > 0)


if __name__ == "__main__":
    sys.exit(main())
