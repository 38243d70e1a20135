"""`python -m tests.real_bugs.launch NPROC SCRIPT [ARG ...]`: run a script on the stand-in, with nothing recorded."""

import sys

from refshard_sim.ranks.script import Job, run_job

if __name__ == "__main__":
    nproc, script, *args = sys.argv[1:]
    result = run_job(Job(script, tuple(args), int(nproc)), timeout=600)
    sys.exit(0 if result.ok else result.describe_failures())
