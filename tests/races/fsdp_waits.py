"""`python -m tests.races.fsdp_waits`: take each stream wait out of FSDP2 in turn, and see whether a race is found.

A wait is taken out by ignoring the calls from its line, in each program of `scripts/overlapping.py` that reaches it.
Where no race is found, the order of all the program's ops is held to their order with the wait.
"""

import ast
import bisect
import contextlib
import io
import itertools
import runpy
import sys
from collections import defaultdict
from pathlib import Path

from refshard_sim.ranks.script import Job, run_job

PROGRAMS = Path(__file__).parent / "scripts/overlapping.py"
WAITS = (".wait_stream", ".wait_event", ".synchronize", "work.wait")
FOUND, IMPLIED, APART, UNREACHED = "found", "other waits give the same order", "harmless", "not reached"
REASONS = {
    "collectives.foreach_reduce 3": "It is in the branch for a group of fewer than one rank.",
    "param_group._reset_iter_state 2": (
        "The gather's output is thrown away unread, and NCCL keeps its memory until the gather is done."
    ),
    "param_group.post_backward 2": (
        "Only a reduction's own buffers are still in use, and FSDP holds them until it waits for that reduction."
    ),
}
"""For each removal that changes the order with no race, or that no program reaches: why."""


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


class Trials:
    """On a rank. It is also the tracker's listener."""

    def __init__(self):
        import torch
        import torch.distributed as dist

        from refshard_sim.bridge.patching import intercept
        from refshard_sim.capture.races.watching import watch_order

        self.next_serial, self.races, self.uses = itertools.count().__next__, [], []
        self.waits, self.left_out, self.reached = waits_in_fsdp(), None, set()
        self.tracker = watch_order(self)
        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())
        dist.barrier()  # The tracker now follows `Work`, so our wrapper goes around its own.
        intercept(dist.Work, "wait", self.wait)
        intercept(torch.cuda.Stream, "wait_stream", self.wait)
        intercept(torch.cuda.Stream, "wait_event", self.wait)
        intercept(torch.cuda.Event, "synchronize", self.wait)
        intercept(self.tracker, "use_of", self.note_use)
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
        return None if name and name == self.left_out else original(*args)

    def note_use(self, original, *args, **options):
        from refshard_sim.standin.lanes import HOST_LANE

        use = original(*args, **options)
        if use.lane is not HOST_LANE:
            self.uses.append((use.lane, use.tick, use.lane.clock, HOST_LANE.clock))
        return use

    def order(self):
        """For each op, how many of each lane's ops it comes after."""
        ticks, order = defaultdict(list), []
        for lane, tick, *clocks in self.uses:
            known = (max(clock.get(other, 0) for clock in clocks) for other in ticks)
            order.append([bisect.bisect_right(earlier, last) for earlier, last in zip(ticks.values(), known)])
            ticks[lane].append(tick)
        return order

    def has_race(self, program, left_out=None):
        import torch

        self.left_out, self.reached, self.races, self.uses = left_out, set(), [], []
        self.tracker.reported.clear()
        self.programs[program]()
        torch.cuda.synchronize()
        self.left_out = None
        return bool(self.races)

    def on_any_rank(self, flag):
        import torch.distributed as dist

        dist.all_gather_object(flags := [None] * dist.get_world_size(), flag)
        return any(flags)

    def run(self, names, programs):
        reached, orders = {}, {}
        for program in programs or self.programs:
            assert not self.has_race(program), self.races
            reached[program], orders[program] = self.reached, self.order()
        for name in names or self.waits.values():
            outcome, where = UNREACHED, []
            for program in (program for program in reached if name in reached[program]):
                has_race, is_reordered = self.has_race(program, name), self.order() != orders[program]
                if self.on_any_rank(has_race):
                    outcome, where = FOUND, [program]
                    break
                where += [program] if self.on_any_rank(is_reordered) else []
                outcome = APART if where else IMPLIED
            yield name, outcome, where


@contextlib.contextmanager
def try_removals(link, options):
    for result in Trials().run(*options):
        link.send(result)
    link.stop()
    yield


def outcomes(names=(), programs=()):
    job = Job(str(PROGRAMS), nproc=4, wrapper="tests.races.fsdp_waits:try_removals", options=(names, programs))
    result = run_job(job, output=io.StringIO(), timeout=600)
    assert result.ok, result.describe_failures()
    return result.messages[0]


def main():
    unexplained = []
    for name, outcome, programs in outcomes(sys.argv[1:]):
        print(f"{name}: {outcome}{' in ' * bool(programs)}{', '.join(programs)}. {REASONS.get(name, '')}".rstrip())
        unexplained += [name] if (outcome in (APART, UNREACHED)) != (name in REASONS) else []
    return f"These have no reason, or need none: {', '.join(unexplained)}" if unexplained else 0


if __name__ == "__main__":
    sys.exit(main())
