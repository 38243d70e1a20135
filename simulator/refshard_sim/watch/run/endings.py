"""Findings for ranks on which the script itself failed."""

from collections.abc import Iterator, Mapping

from refshard.defects import Defect, Failure
from refshard.defects.lookup import behind_error
from refshard.text import format_ranks
from refshard_sim.bridge.private import RELEASE
from refshard_sim.capture.records import Operation
from refshard_sim.oracle.checker import Checker
from refshard_sim.oracle.checkpoints import checkpoint_defects
from refshard_sim.oracle.judge import layouts_of
from refshard_sim.oracle.known import known_defects
from refshard_sim.oracle.report import Finding
from refshard_sim.ranks.script import Ending

_VERBS = {"error": "raised", "exit": "exited", "crash": "crashed"}


def failure_findings(failed: Mapping[int, Ending], checker: Checker, already_explained: bool) -> Iterator[Finding]:
    """One finding for each distinct failure. A lost connection is reported only when nothing else explains it."""
    causes = {rank: ending for rank, ending in failed.items() if ending.kind != "stranded"}
    alike: dict[tuple[object, ...], list[int]] = {}
    for rank, ending in sorted((causes if causes or already_explained else failed).items()):
        alike.setdefault((ending.kind, ending.site, ending.message.partition(":")[0]), []).append(rank)
    others = [rank for rank in range(checker.report.nproc) if rank not in failed]
    waiting = [rank for rank in others if checker.collectives.awaited_by(rank)]
    for ranks in alike.values():
        yield _finding(failed[ranks[0]], ranks, waiting, checker)


def _finding(ending: Ending, ranks: list[int], waiting: list[int], checker: Checker) -> Finding:
    kind = "error" if ending.kind == "stranded" else ending.kind
    end = checker.ends.get(ranks[0])
    operation = end.operation if end else None
    only = " only" if len(ranks) < checker.report.nproc else ""
    empty = _note_empty_shard(operation, ranks[0]) if only else ""
    left = f" That left {format_ranks(waiting)} waiting in a collective." if waiting else ""
    subject = operation.name if operation else "the script"
    return Finding(
        kind,
        f"{subject} {_VERBS[kind]} on {format_ranks(ranks)}{only}: {_sentence(ending.message)}{empty}{left}",
        operation.site if operation else ending.site,
        tuple(ranks),
        checker.serials[ranks[0]],
        operation.name if operation else None,
        layouts_of(operation) if operation else (),
        (*_known(operation, ending.traceback), *behind_error(ending.traceback, RELEASE)),
        ending.traceback,
    )


def _known(operation: Operation | None, report: str) -> tuple[Defect, ...]:
    if operation is None:
        return ()
    if operation.category in ("save", "load"):
        return checkpoint_defects(
            operation.category, (operand.form for operand in operation.inputs), Failure.ERROR, report
        )
    return known_defects(operation, "error", report)


def _sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text.removesuffix(': ')}."


def _note_empty_shard(operation: Operation | None, rank: int) -> str:
    if operation and any(0 in operand.shape and 0 not in operand.form.shape for operand in operation.inputs):
        return f" Rank {rank}'s shard is empty, though the tensor is not."
    return ""
