"""`refshard defects ID --report`: a bug report for torch's tracker, in Markdown."""

import importlib.metadata
import importlib.util

from refshard.defects import Defect, Severity
from refshard.defects.aten.entry import AtenDefect
from refshard.releases import RELEASES, nearest_release

_LONGEST_VALUE = 200


def bug_report(entry: Defect, script: str) -> str:
    """Where the installed torch has the defect, its pinned case is run, so that the report has real values."""
    unaffected = [name for name in RELEASES if name not in entry.releases]
    sections = {
        "Describe the bug": entry.cause + (" No error is raised." if entry.severity is Severity.SILENT else ""),
        "To reproduce": f"It needs only torch, and runs on CPUs.\n\n```python\n{script}```",
        "Expected": "The same values, shape and dtype on every rank as whole tensors on one device give.",
        "Actual": "\n\n".join([f"{entry.symptom_text[:1].upper()}{entry.symptom_text[1:]}.", *_observed(entry)]),
        "Releases affected": ", ".join(entry.releases)
        + "."
        + (f" Not seen on {', '.join(unaffected)}." if unaffected else ""),
        "Rule at fault": _rule(entry),
        "Existing reports": entry.upstream or f"{entry.upstream_text.capitalize()}.",
    }
    title = entry.cause.removesuffix(".")
    return f"# {title}\n" + "".join(f"\n## {heading}\n\n{text}\n" for heading, text in sections.items())


def _rule(entry: Defect) -> str:
    if not isinstance(entry, AtenDefect):
        return f"Not traced to one function. {entry.cause}"
    return f"torch/distributed/tensor/{entry.rule}.\n\nIt affects {', '.join(f'`aten.{op}`' for op in entry.ops)}."


def _observed(entry: Defect) -> list[str]:
    if importlib.util.find_spec("torch") is None:
        return []
    version = importlib.metadata.version("torch")
    release = nearest_release(version)
    if release.name not in entry.releases:
        return []
    from refshard_sim.conformance.areas import get_area
    from refshard_sim.conformance.sweep import run_case
    from refshard_sim.conformance.worlds import Worlds

    with Worlds() as worlds:
        check = run_case(get_area(entry.area), entry.pinned, worlds, release)
    lines = []
    for mismatch in filter(lambda each: each.is_symptom_of(entry), check.mismatches):
        lines.append(mismatch.message.partition("\n")[0])
        lines += [
            f"rank {rank}: expected {wanted[:_LONGEST_VALUE]}, got {found[:_LONGEST_VALUE]}"
            for rank, wanted, found in mismatch.rows
        ]
    return [f"On torch {version}:", "\n".join(["```", *lines, "```"])] if lines else []
