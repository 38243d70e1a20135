"""A comparison as text."""

import os
from collections import defaultdict
from collections.abc import Sequence

from refshard.text import counted
from refshard.training.comparison import Comparison, TrainingFinding
from refshard.training.records.schema import Place

_MOST_NAMES = 4
_MOST_GROUPS = 6
_KNOCK_ON = ("unknown", "replicas-differ", "scaled")


def format_place(place: Place | None) -> str:
    """` (train.py:12)`, or nothing."""
    return f" ({place.file.removeprefix(os.getcwd() + os.sep)}:{place.line})" if place else ""


def format_module(name: str) -> str:
    return f"module {name}" if name[:1].isdigit() else name or "the model"


def format_share(share: float) -> str:
    """A relative error, to two digits."""
    if share >= 1e4:
        return f"{share * 100:.2g}%"
    return f"{float(f'{share * 100:.2g}'):.10f}".rstrip("0").rstrip(".") + "%"


def format_names(names: Sequence[str]) -> str:
    shown = list(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        shown.append(f"{len(names) - _MOST_NAMES:,} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))


def describe(comparison: Comparison) -> list[str]:
    """The whole report, a line at a time."""
    paragraphs = describe_findings(comparison.findings)
    if comparison.findings and comparison.agrees:
        paragraphs.append([f"Still agrees: {'; '.join(comparison.agrees)}."])
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in (comparison.uncompared | comparison.uncompared_buffers).items():
        by_reason[reason].append(name)
    paragraphs.append([f"Not compared: {format_names(names)}: {reason}." for reason, names in by_reason.items()])
    if not any(finding.cause == "warning" for finding in comparison.findings):
        paragraphs.append([f"Warning ({warning.kind}): {warning.message}" for warning in comparison.warnings])
    paragraphs += [comparison.notes, [*_resolution(comparison), _verdict(comparison)]]
    return [line for paragraph in paragraphs if paragraph for line in ("", *paragraph)][1:]


def describe_findings(findings: Sequence[TrainingFinding]) -> list[list[str]]:
    """Findings with one explanation are told once, and those that the first may have caused are only named."""
    groups: dict[object, list[TrainingFinding]] = defaultdict(list)
    for finding in findings:
        told = finding.headline if finding.cause == "warning" else finding.cause == "unknown" or finding.explanation
        groups[finding.kind, finding.cause, told].append(finding)
    paragraphs: list[list[str]] = []
    left = []
    for first, *others in groups.values():
        if paragraphs and (len(paragraphs) == _MOST_GROUPS or (first.kind == "gradient" and first.cause in _KNOCK_ON)):
            left += [finding.name or "" for finding in (first, *others)]
            continue
        lines = first.lines
        if others:
            also = f"The same goes for {format_names([other.name or '' for other in others])}."
            lines.insert(1 + len(first.explanation.splitlines()), also)
        paragraphs.append([lines[0], *(f"  {line}" for line in lines[1:])])
    return [*paragraphs, [f"Also differing, perhaps as a result: {format_names(left)}."]] if left else paragraphs


def _resolution(comparison: Comparison) -> list[str]:
    found = comparison.resolution
    if found is None or comparison.exit_status:
        return []
    how = "as measured" if comparison.is_noise_measured else "as assumed from the dtypes"
    lines = [
        f"Rounding, {how}, would have let an error of {format_share(found.typical)} show in a typical {found.kind}, "
        f"and one of {format_share(found.worst)} in {found.worst_name}, the noisiest."
    ]
    if found.unresolved:
        lines.append(f"The {found.kind} of {format_names(found.unresolved)} is zero but for rounding, in both runs.")
    return lines


def _verdict(comparison: Comparison) -> str:
    runs = f"{counted(comparison.nproc, 'rank')} against {comparison.reference_nproc}"
    if comparison.resumed_after is not None:
        runs = f"{counted(comparison.nproc, 'rank')} resumed after step {comparison.resumed_after}"
        runs += "" if comparison.nproc == comparison.reference_nproc else f" from {comparison.reference_nproc}"
    if comparison.findings:
        return f"FAIL: {counted(len(comparison.findings), 'finding')}, on {runs}."
    if comparison.inconclusive:
        return f"NO VERDICT: {comparison.inconclusive}"
    tensors = counted(len(comparison.compared), "tensor")
    if not comparison.steps:
        return f"PASS: the modules' outputs and {tensors} agree, on {runs}. No optimizer took a step."
    agree = "agrees, with its" if len(comparison.compared) == 1 else "agree, with their"
    return f"PASS: {tensors} {agree} gradients, through {counted(comparison.steps, 'step')}, on {runs}."
