"""`python -m tests.races.fsdp_waits`: take each stream wait out of FSDP2 in turn, and see whether a race is found.

A wait is taken out by ignoring the calls that come from its line. Each is tried in the programs of
`scripts/overlapping.py` that reach it.
"""

import ast
import contextlib
import io
import itertools
import runpy
import sys
from pathlib import Path

from refshard_sim.ranks.script import Job, run_job

PROGRAMS = Path(__file__).parent / "scripts/overlapping.py"
HARMLESS = {}
"""For a wait whose removal is not found: the waits that do its work too. Taken out together, they are found."""


def waits_in_fsdp():
    """From each wait's file and line to its name: the function that it is in, and its number there."""
    from torch.distributed.fsdp import _fully_shard

    waits = {}
    for path in sorted(Path(_fully_shard.__file__).parent.glob("*.py")):
        functions = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef)]
        for function in functions:
            calls = [node.func for node in ast.walk(function) if isinstance(node, ast.Call)]
            lines = sorted(call.end_lineno for call in calls if ast.unparse(call).endswith(WAITS))
            for number, line in enumerate(lines, 1):
                waits[str(path), line] = f"{path.stem.removeprefix('_fsdp_')}.{function.name} {number}"
    return waits


WAITS = (".wait_stream", ".wait_event", ".synchronize", "work.wait")


class Trials:
    """On a rank. It is also the tracker's listener."""

    def __init__(self):
        import torch
        import torch.distributed as dist

        from refshard_sim.bridge.training import intercept
        from refshard_sim.capture.races.watching import watch_order

        self.next_serial, self.races = itertools.count().__next__, []
        self.waits, self.left_out, self.reached = waits_in_fsdp(), (), set()
        self.tracker = watch_order(self)
        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())
        dist.barrier()  # The tracker now follows `Work`, and our wrapper goes around its own.
        for owner, name in [(torch.cuda.Stream, "wait_stream"), (torch.cuda.Stream, "wait_event")]:
            intercept(owner, name, self.wait)
        intercept(torch.cuda.Event, "synchronize", self.wait)
        intercept(dist.Work, "wait", self.wait)
        programs = runpy.run_path(str(PROGRAMS))["PROGRAMS"]
        self.programs = {name: program for name, program in programs.items() if name.startswith("fsdp2_")}

    def post(self, record):
        self.races.append(record)

    def is_our_own_work(self):
        return False

    def fault(self, error):
        raise error

    def wait(self, original, *args):
        caller = sys._getframe(2)
        self.reached.add(name := self.waits.get((caller.f_code.co_filename, caller.f_lineno)))
        return None if name in self.left_out else original(*args)

    def has_race(self, program, left_out=()):
        import torch
        import torch.distributed as dist

        self.left_out, self.reached, self.races = left_out, set(), []
        self.tracker.reported.clear()
        self.programs[program]()
        torch.cuda.synchronize()
        self.left_out, found = (), torch.tensor(len(self.races), device="cuda")
        dist.all_reduce(found)
        return bool(found)

    def run(self, removals):
        reached = {}
        for program in self.programs:
            assert not self.has_race(program), self.races
            reached[program] = self.reached
        for left_out in removals or [(name,) for name in self.waits.values()] + [(one, *more) for one, more in HARMLESS.items()]:
            reaching = [program for program in self.programs if left_out[0] in reached[program]]
            yield left_out, bool(reaching), next((one for one in reaching if self.has_race(one, left_out)), None)


@contextlib.contextmanager
def try_removals(link, removals):
    for outcome in Trials().run(removals):
        link.send(outcome)
    yield


def outcomes(removals=()):
    """For each set of waits: whether a program reaches the first, and the first program in which a race is found."""
    job = Job(__file__, ("--on-rank",), 4, wrapper="tests.races.fsdp_waits:try_removals", options=removals)
    result = run_job(job, output=io.StringIO(), timeout=600)
    assert result.ok, result.describe_failures()
    return {left_out: (is_reached, program) for left_out, is_reached, program in result.messages[0]}


def main():
    found, status = outcomes([tuple(word.split("+")) for word in sys.argv[1:]]), 0
    for left_out, (is_reached, program) in found.items():
        print(f"{' + '.join(left_out):70} {f'found in {program}' if program else 'not found' if is_reached else 'not reached'}")
    return status


if __name__ == "__main__" and "--on-rank" not in sys.argv:
    sys.exit(main())
