"""The `refshard ckpt` commands' results, for people."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from refshard.text import counted, format_bytes, format_shape, printable

if TYPE_CHECKING:
    from refshard.storage.tools.diff import CheckpointDiff
    from refshard.storage.tools.verify import Verification

_MOST_LINES = 20
_WIDEST_COLUMN = 100


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def _print_findings(findings: Iterable[tuple[str, str]]) -> None:
    """A lost file makes a finding for every key, so each kind is cut short on its own and hides no other."""
    by_kind: dict[str, list[str]] = {}
    for kind, message in findings:
        by_kind.setdefault(kind, []).append(message)
    for kind, messages in by_kind.items():
        _say(*(f"  {kind}: {message}" for message in messages[:_MOST_LINES]))
        if len(messages) > _MOST_LINES:
            _say(f"  {kind}: and {len(messages) - _MOST_LINES:,} more, which --json lists")


def _print_rows(
    headers: Sequence[str], rows: list[tuple[Any, ...]], right: Sequence[str] = (), out_of: int = 0
) -> None:
    """A table that never folds, because people search its long keys and paste them into patterns."""
    from rich.cells import cell_len

    if not rows:
        return
    lines = [[printable(str(cell)) for cell in row] for row in [headers, *rows]]
    widths = [min(max(map(cell_len, column)), _WIDEST_COLUMN) for column in zip(*lines)]
    print()
    for line in [lines[0], ["─" * width for width in widths], *lines[1:]]:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths)]
        print(
            "   ".join(
                gap + cell if name in right else cell + gap for name, cell, gap in zip(headers, line, gaps)
            ).rstrip()
        )
    if out_of > len(rows):
        _say(f"and {out_of - len(rows):,} more, which --json lists")


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5:,} more" if len(keys) > 5 else "")


def print_summary(summary: dict[str, Any]) -> None:
    tensors, values, files = summary["tensors"], summary["values"], summary["files"]
    kind = summary["format"] + (f" from {summary['framework']}" if summary["framework"] else "")
    _say(
        f"{summary['path']}: {kind}, {counted(len(tensors), 'tensor')} of "
        f"{format_bytes(summary['bytes'])} in {counted(summary['chunks'], 'chunk')}, "
        f"{counted(len(values), 'plain value')}"
    )
    rows: list[tuple[Any, ...]] = [
        (
            row["key"],
            format_shape(row["shape"]),
            row["dtype"],
            format_bytes(row["bytes"]),
            row["chunks"],
            row["sharding"],
        )
        for row in tensors
    ]
    _print_rows(("key", "shape", "dtype", "bytes", "chunks", "sharding"), rows, ("bytes", "chunks"))
    _print_rows(("key", "value"), [(row["key"], row["shown"]) for row in values])
    largest_first = sorted(files, key=lambda row: -row["bytes"])
    rows = [(row["name"], row["records"], format_bytes(row["bytes"])) for row in largest_first]
    _print_rows(("file", "records", "bytes"), rows[:_MOST_LINES], ("records", "bytes"), len(rows))
    if len(files) > 1:
        _say("", f"The largest of {len(files):,} files holds {summary['imbalance']:.2f} times the mean.")
    if summary["notes"]:
        _say("", *summary["notes"])
    if summary["findings"] or summary["unreadable_records"]:
        _say("", "Not all of it can be read. `refshard ckpt verify` says why.")


def print_verification(path: str, result: "Verification") -> None:
    checked = f"{counted(result.records_checked, 'record')} checked"
    if result.is_damaged:
        _say(f"{path}: damaged. {counted(len(result.findings), 'finding')}, {checked}.")
    elif result.findings:
        _say(f"{path}: could not be verified, because it uses a feature that we cannot read.")
    else:
        _say(f"{path}: nothing found. {checked}.")
    _print_findings((finding.kind, finding.message) for finding in result.findings)
    for title, lines in (("Notes:", result.notes), ("What this cannot prove:", result.limits)):
        if lines:
            _say("", title, *(f"  {line}" for line in lines))


def print_comparison(result: "CheckpointDiff", renamed: str | None, *, exact: bool) -> None:
    equal = f"{counted(result.equal_keys, 'key')} equal {'bit for bit' if exact else 'within the tolerance'}"
    _say(f"{counted(len(result.differences), 'difference')}; {equal}." if result.differences else f"The same: {equal}.")
    _print_findings((difference.kind, difference.message) for difference in result.differences)
    if renamed:
        _say(f"Keys were renamed in {renamed}.")
    if result.not_compared:
        _say(f"Not compared, since safetensors holds no plain values: {_some(result.not_compared)}.")


def print_load_plan(plan: dict[str, Any]) -> None:
    needed, read = plan["bytes_needed"], plan["bytes_read"]
    ratio = f", {read / needed:.2f} times as much" if needed else ""
    _say(
        f"{counted(len(plan['ranks']), 'rank')}, {counted(plan['reads'], 'read')}: {format_bytes(needed)} needed, "
        f"and torch reads {format_bytes(read)}{ratio}."
    )
    sizes = "bytes_needed", "bytes_read", "record_bytes"
    headers = "rank", "reads", "needed", "torch reads", "with headers", "files"
    rows: list[tuple[Any, ...]] = [
        (row["rank"], row["reads"], *(format_bytes(row[size]) for size in sizes), row["files_touched"])
        for row in plan["ranks"][:64]
    ]
    _print_rows(headers, rows, headers, len(plan["ranks"]))
    boxes = "chunk_offsets", "storage_offsets", "dest_offsets", "lengths"
    rows = [
        (read["key"], read["file"], *("" if read[box] is None else list(read[box]) for box in boxes))
        for read in plan["reads_of_rank"] or ()
    ]
    _print_rows((f"rank {plan['rank']} reads", "file", "chunk at", "from", "to", "lengths"), rows)
    _say(*plan["notes"])


def print_resharded(result: dict[str, Any]) -> None:
    _say(
        f"Wrote {result['path']}: {counted(result['tensors'], 'tensor')} in {counted(result['chunks'], 'chunk')} and "
        f"{counted(result['values'], 'plain value')}, {format_bytes(result['bytes'])} in "
        f"{counted(result['files'], 'file')}.",
        *result["notes"],
    )
    if result["left_out"]:
        _say(f"Left out, since they hold objects that only torch can save anew: {_some(result['left_out'])}.")


def print_exported(result: dict[str, Any]) -> None:
    files = f" in {len(result['files']):,} files" if len(result["files"]) > 1 else ""
    _say(f"Wrote {result['path']}: {counted(result['tensors'], 'tensor')}, {format_bytes(result['bytes'])}{files}.")
    if result["without_prefix"]:
        _say(f"Left out, since they lack the prefix: {_some(result['without_prefix'])}.")
    if result["left_out"]:
        _say(f"Left out, since safetensors holds no plain values: {_some(result['left_out'])}.")
    _say(*result["notes"])
