"""A grid's results as text, and as JUnit's XML."""

from collections import defaultdict
from xml.etree import ElementTree

from refshard.grid.results import Results, Status, Trial
from refshard.grid.settings import Acceptance, Grid
from refshard.text import counted, printable
from refshard.training.wording import describe, describe_findings, format_names

_FIRST_CHOICES = "The reference is the first choice of every axis. It must run, and agree with itself."


def describe_results(results: Results) -> list[str]:
    """The whole report, a line at a time."""
    paragraphs = [describe_trial(trial) for status in Status for trial in results.with_status(status)]
    return _lines([*paragraphs, *remarks(results), [verdict(results)]])


def describe_trial(trial: Trial) -> list[str]:
    if trial.status is Status.ACCEPTED:
        lines = [trial.comparison.findings[0].headline]
        lines += [f"Reason: {acceptance.reason}" for acceptance in trial.acceptances]
    elif trial.status is Status.FAIL:
        lines = _lines(describe_findings(trial.findings))
    else:
        lines = [trial.comparison.inconclusive or ""]
    if not any(trial.combination) and trial.status is not Status.ACCEPTED:
        lines.append(_FIRST_CHOICES)
    indented = [f"  {line}" if line else "" for line in _lines([[*lines, "To repeat it:"]])]
    return [printable(f"{trial.status.value} with {trial.title}:"), *indented, f"    {trial.command}"]


def whole_comparison(trial: Trial) -> str:
    """What `compare` would print, and its command."""
    return "\n".join(_lines([describe(trial.comparison), [trial.command]]))


def remarks(results: Results) -> list[list[str]]:
    """Paragraphs on what is neither a pass nor a failure."""
    paragraphs = [[_describe_stale(results.grid, acceptance) for acceptance in results.stale]]
    for warning, trials in () if results.grid.options.get("strict") else results.warnings:
        more = f" and {counted(len(trials) - 1, 'more combination')}" if trials[1:] else ""
        paragraphs.append([f"Warning ({warning.kind}), with {trials[0].title}{more}:", f"  {warning.message}"])
    uncompared: dict[str, dict[str, None]] = defaultdict(dict)
    for comparison in (trial.comparison for trial in results.trials if trial.status is Status.PASS):
        for name, reason in (comparison.uncompared | comparison.uncompared_buffers).items():
            uncompared[reason][name] = None
    notes = [f"Not always compared: {format_names(list(names))}: {reason}." for reason, names in uncompared.items()]
    if results.unchecked_pairs:
        pairs = counted(results.unchecked_pairs, "other pair of choices", "other pairs of choices")
        notes.append(f"Not checked: {pairs}, for want of a combination that passes.")
    return [paragraph for paragraph in (*paragraphs, notes) if paragraph]


def verdict(results: Results) -> str:
    shard = results.shard
    within = f", in shard {shard.number} of {shard.total}" if shard.total > 1 else ""
    counts = {status: len(results.with_status(status)) for status in Status}
    passes = sum(trial.status is Status.PASS for trial in results.trials)
    parts = [counted(counts[Status.FAIL], "failure")] if counts[Status.FAIL] else []
    if counts[Status.NO_VERDICT]:
        parts.append(f"{counted(counts[Status.NO_VERDICT], 'set')} of choices with no verdict")
    if counts[Status.ACCEPTED]:
        parts.append(counted(counts[Status.ACCEPTED], "accepted failure"))
    if results.stale:
        parts.append(counted(len(results.stale), "stale acceptance"))
    parts.append(f"{passes:,} of {counted(len(results.trials), 'combination')} passed")
    if not results.planned:
        parts[-1] = "there was no combination left to run"
    return f"{('PASS', 'FAIL', 'NO VERDICT')[results.exit_status]}: {'; '.join(parts)}{within}."


def junit_xml(results: Results, name: str) -> str:
    """A test for each combination. One that only contains a smaller failure is skipped, so that it counts once."""
    suite = ElementTree.Element("testsuite", name=printable(name))

    def add(title: str, seconds: float, tag: str | None, message: str, text: str) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=printable(name), name=printable(title))
        case.set("time", f"{seconds:.3f}")
        if tag:
            ElementTree.SubElement(case, tag, message=printable(message)).text = text
        else:
            ElementTree.SubElement(case, "system-out").text = text

    for trial in results.trials:
        explanation = results.explanation_of(trial)
        if explanation is None:
            tag, message = None, ""
        elif explanation is not trial:
            tag, message = "skipped", f"{trial.status.value}, shrunk to {explanation.title}"
        elif trial.status is Status.ACCEPTED:
            tag, message = "skipped", "Accepted: " + " ".join(entry.reason for entry in trial.acceptances)
        elif trial.status is Status.FAIL:
            tag, message = "failure", trial.findings[0].headline
        else:
            tag, message = "error", f"NO VERDICT: {trial.comparison.inconclusive}".partition("\n")[0]
        add(trial.title, trial.seconds, tag, message, whole_comparison(trial))
    for acceptance in results.stale:
        tag, message = "failure" if results.fails_for_stale else "skipped", _describe_stale(results.grid, acceptance)
        add(f"[[accept]] {results.grid.accepted.index(acceptance) + 1}", 0, tag, message, "")
    totals = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {key: str(len(suite.findall(path))) for key, path in totals.items()}
    suite.set("time", f"{sum(trial.seconds for trial in results.trials):.3f}")
    root = ElementTree.Element("testsuites", suite.attrib | {"name": "refshard check"})
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _describe_stale(grid: Grid, acceptance: Acceptance) -> str:
    number = grid.accepted.index(acceptance) + 1
    return f"The finding of [[accept]] {number} no longer occurs. Remove that entry. Its reason: {acceptance.reason}"


def _lines(paragraphs: list[list[str]]) -> list[str]:
    texts = [text for paragraph in paragraphs for text in ("", *paragraph)][1:]
    return [printable(line) for text in texts for line in text.split("\n")]
