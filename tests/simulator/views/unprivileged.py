"""Runs some code on two processes that share a view, as a user who is not root. This loads no torch."""

import concurrent.futures.thread  # noqa: F401 - the user may not be allowed to read Python's own files
import os
import sys
import traceback
from pathlib import Path

from refshard.errors import UnavailableError
from refshard_sim.views.linux import libc
from refshard_sim.views.standalone import continue_in_view

USER = 4321
_DUMPABLE = 4


def run(rank, code):
    try:
        continue_in_view(f"test-{os.getppid()}", Path("record").resolve(), [])
        exec(code, {"rank": rank, "os": os, "Path": Path})
    except UnavailableError as error:
        print(error, file=sys.stderr)
        os._exit(2)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)
    libc("prctl", _DUMPABLE, 1, 0, 0, 0)  # As it is after a login.
    for rank in range(2):
        if not os.fork():
            run(rank, sys.argv[1])
    sys.exit(max(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)))
