"""`python -m refshard_sim.conformance.op_db RESULTS`: the whole sweep. Run it again to resume.

Under torchrun each process takes its share of the ops, on local ranks of its own.
"""

import os
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from refshard.errors import RefshardError
from refshard.text import counted
from refshard_sim.conformance.op_db.sample import select_ops
from refshard_sim.conformance.op_db.whole_sweep import WholeSweep
from refshard_sim.conformance.runner import installed_release
from refshard_sim.conformance.worlds import Worlds

_LONGEST_WAIT = timedelta(days=1)


def main(
    results: Annotated[Path, typer.Argument(help="The folder for each op's verdict, and for reproducers.")],
    op: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Only these ops. Repeatable.")] = None,
    rounds: Annotated[int, typer.Option(min=1, max=100, help="A round is about 15 cases of each op.")] = 1,
    cases: Annotated[int | None, typer.Option(min=1, max=10_000, help="Cases of each op, in place of rounds.")] = None,
    seed: int = 0,
) -> None:
    """Check every op in torch's op database on DTensors. Exits with 1 if a failure is in no ledger entry."""
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    sweep, verdicts = WholeSweep(results, installed_release(), seed, rounds, cases), Counter[str]()
    try:
        with Worlds() as worlds:
            names = select_ops(worlds, op or ())
            for name in names[rank::processes]:
                verdict = sweep.check(name, worlds)
                verdicts[verdict.verdict] += 1
                print(f"{name}: {verdict.verdict}", *verdict.defects, flush=True)
    except (RefshardError, OSError) as error:
        print(f"refshard: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    verdicts = _added_over_the_job(verdicts) if processes > 1 else verdicts
    if not rank:
        tallies = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        print(f"{counted(len(names), 'op')}: {tallies}. Results and reproducers are in {sweep.folder}")
    raise typer.Exit(1 if verdicts["diverged"] else 0)


def _added_over_the_job(verdicts: Counter[str]) -> Counter[str]:
    """The verdicts of all processes. Waiting for them also keeps torchrun from ending them when one exits with 1."""
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=_LONGEST_WAIT)
    gathered = [Counter[str]()] * dist.get_world_size()
    dist.all_gather_object(gathered, verdicts)
    dist.destroy_process_group()
    return sum(gathered, Counter())


if __name__ == "__main__":
    typer.run(main)
