"""`torchrun ... -m refshard_sim conform` or `calibrate`: the `refshard` command, on the ranks of that job."""

import os
import signal
import sys

from refshard.cli.main import main as refshard
from refshard.errors import UnavailableError
from refshard_sim.ranks.torchrun import CANNOT_RUN, TorchrunJob, launched_by_torchrun


def _run_command() -> int:
    try:
        refshard()
    except SystemExit as stop:
        return int(stop.code or 0)
    finally:
        sys.stdout.flush()
    return 0


def _join() -> TorchrunJob:
    """Gloo may greet on standard output, which is kept for the report."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        return TorchrunJob()
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def main() -> int:
    """Rank 0 runs the command and reports, and every rank returns its exit status."""
    if not launched_by_torchrun():
        return _run_command()
    try:
        job = _join()
    except UnavailableError as error:
        print(f"refshard: {error}", file=sys.stderr)
        return CANNOT_RUN
    try:
        return job.follow() if job.rank else job.lead(_run_command)
    finally:
        # Python drops its handlers as it exits, and torchrun signals the rest once one rank has exited with a finding.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


if __name__ == "__main__":
    sys.exit(main())
