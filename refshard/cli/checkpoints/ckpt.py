"""`refshard ckpt`: what is in a checkpoint, whether it is whole, and new ones made from it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refshard.cli.checkpoints import ckpt_text
from refshard.cli.options import KeysOption, MeshOption, RankOption, RulesOption, TorchOption, read_mesh
from refshard.cli.output import JsonFlag, print_json, progress
from refshard.errors import InputError
from refshard.releases import DEFAULT_RELEASE, get_release
from refshard.text import quoted, shown_url

if TYPE_CHECKING:
    from refshard.storage import Checkpoint

command = typer.Typer(
    help="Inspect, verify, compare, reshard and export checkpoints on disk or at a URL, without torch.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_WHERE = "The path or URL of a checkpoint's folder, its metadata file, or a .safetensors or torch.save file."
PathArgument = Annotated[str, typer.Argument(metavar="PATH", help=_WHERE)]
SourceArgument = Annotated[str, typer.Argument(metavar="SRC", help=_WHERE)]
TimeoutOption = Annotated[
    float, typer.Option("--timeout", metavar="SECONDS", help="How long to wait for any one answer from a URL.")
]
PrefixOption = Annotated[
    list[str] | None,
    typer.Option("--strip-prefix", metavar="PREFIX", help="Take only the keys under this, and drop it. Repeatable."),
]
RenameOption = Annotated[
    list[str] | None,
    typer.Option("--rename", metavar="PATTERN=REPLACEMENT", help="Replace a regular expression in keys. Repeatable."),
]
_TIMEOUT = 60.0


class ExportFormat(StrEnum):
    SAFETENSORS = "safetensors"
    HF = "hf"


@contextmanager
def _bar(description: str, total: int | None = None, *, in_bytes: bool = False) -> Iterator[Callable[[int], None]]:
    from rich.progress import DownloadColumn, TimeRemainingColumn, TransferSpeedColumn

    bar = progress()
    if in_bytes:
        bar.columns = *bar.columns[:2], DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn()
    with bar:
        task = bar.add_task(description, total=total)
        yield lambda count: bar.advance(task, count)


def _open(paths: Sequence[str], timeout: float, patterns: list[str] | None = None) -> list["Checkpoint"]:
    from refshard.storage import open_checkpoint

    with _bar("Reading metadata"):
        checkpoints = [open_checkpoint(path, timeout=timeout) for path in paths]
    return _choose(checkpoints, patterns)


def _choose(checkpoints: list["Checkpoint"], patterns: list[str] | None) -> list["Checkpoint"]:
    for pattern in patterns or ():
        if not any(checkpoint.matching([pattern]) for checkpoint in checkpoints):
            example = quoted(next(iter(checkpoints[0]), "model.weight"))
            raise InputError(
                f"--key {quoted(pattern)} matches no key. It is a glob over whole keys, such as {example}."
            )
    return [checkpoint.matching(patterns or ()) for checkpoint in checkpoints]


def _tensor_bytes(checkpoint: "Checkpoint") -> int:
    return sum(tensor.nbytes for tensor in checkpoint.tensors.values())


def _exit(*, found: bool, unchecked: bool) -> None:
    raise typer.Exit(1 if found else 2 if unchecked else 0)


@command.command()
def inspect(
    path: PathArgument, keys: KeysOption = None, timeout: TimeoutOption = _TIMEOUT, as_json: JsonFlag = False
) -> None:
    """List the tensors, their sharding and the files. No tensor data is read."""
    from refshard.storage.tools.summary import summarize

    [checkpoint] = _open([path], timeout, keys)
    with _bar("Inspecting"):
        summary = summarize(checkpoint)
    (print_json if as_json else ckpt_text.print_summary)(summary)


@command.command()
def verify(path: PathArgument, timeout: TimeoutOption = _TIMEOUT, as_json: JsonFlag = False) -> None:
    """Check that a checkpoint is whole.

    Finds gaps, overlaps, missing or short files, wrong CRCs, and records that disagree with the metadata.
    """
    from refshard.storage import CheckpointError
    from refshard.storage.tools import verify as verifier

    try:
        [checkpoint] = _open([path], timeout)
    except CheckpointError as error:
        result = verifier.Verification([error.finding], limits=["Nothing else was checked."])
    else:
        with _bar("Verifying", verifier.stored_bytes(checkpoint), in_bytes=True) as advance:
            result = verifier.verify(checkpoint, advance)
    if as_json:
        findings = [finding.to_json() for finding in result.findings]
        print_json({"path": shown_url(path), **vars(result), "findings": findings})
    else:
        ckpt_text.print_verification(shown_url(path), result)
    _exit(found=result.is_damaged, unchecked=bool(result.findings))


@command.command()
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=_WHERE)],
    b: Annotated[str, typer.Argument(metavar="B", help="The reference, which --rtol is relative to.")],
    rtol: Annotated[float | None, typer.Option("--rtol", help="Accept |a - b| <= atol + rtol * |b|.")] = None,
    atol: Annotated[float | None, typer.Option("--atol", help="With neither, values must match bit for bit.")] = None,
    keys: KeysOption = None,
    prefixes: PrefixOption = None,
    renames: RenameOption = None,
    timeout: TimeoutOption = _TIMEOUT,
    as_json: JsonFlag = False,
) -> None:
    """Compare two checkpoints by global value. Their shardings and formats may differ.

    --strip-prefix and --rename apply to A, to B or to both: whichever leaves the most keys in common.
    """
    from refshard.storage.tools import diff as differ
    from refshard.storage.tools.comparing import DiffTolerance
    from refshard.storage.tools.renaming import Renaming, renamed_to_match

    tolerance = None if rtol is None and atol is None else DiffTolerance(rtol or 0.0, atol or 0.0)
    renaming, renamed = Renaming(prefixes or (), renames or ()), None
    first, second = _open([a, b], timeout, None if renaming else keys)
    if renaming:
        first, second, renamed = renamed_to_match(first, second, renaming, _choose([first, second], keys))
    with _bar("Comparing", _tensor_bytes(second), in_bytes=True) as advance:
        result = differ.diff(first, second, tolerance, advance)
    if as_json:
        differences = [difference.to_json() for difference in result.differences]
        sides = {"a": shown_url(a), "b": shown_url(b)}
        print_json({**sides, "equal": not differences, "renamed": renamed, **vars(result), "differences": differences})
    else:
        ckpt_text.print_comparison(result, renamed, exact=tolerance is None)
    _exit(found=result.found_any, unchecked=bool(result.differences))


@command.command("plan-load")
def plan_load(
    path: PathArgument,
    mesh: MeshOption,
    placements: RulesOption,
    rank: RankOption = None,
    keys: KeysOption = None,
    torch: TorchOption = DEFAULT_RELEASE,
    timeout: TimeoutOption = _TIMEOUT,
    as_json: JsonFlag = False,
) -> None:
    """Show what each rank reads to load into these placements."""
    from refshard.layout.patterns import PlacementRules
    from refshard.storage.tools import load_plan

    rules = PlacementRules(read_mesh(mesh), placements)
    [checkpoint] = _open([path], timeout, keys)
    with _bar("Planning", len(checkpoint.tensors)) as advance:
        plan = load_plan.plan_load(checkpoint, rules, advance, torch=torch)
        names = "reads", "bytes_needed", "bytes_read", "record_bytes", "files_touched"
        totals = {name: getattr(plan, name) for name in names}
        reads = None if rank is None else load_plan.reads_of_rank(checkpoint, rules, rank, torch=torch)
    rows = zip(range(rules.mesh.world_size), *(column.tolist() for column in totals.values()))
    ranks = [dict(zip(("rank", *totals), row)) for row in rows]
    document = {
        "path": shown_url(path),
        "torch": get_release(torch).name,
        "mesh": str(rules.mesh),
        **{name: sum(row[name] for row in ranks) for name in names[:-1]},
        "ranks": ranks,
        "bytes_served": dict(zip(checkpoint.files, plan.bytes_served.tolist())),
        "rank": rank,
        "reads_of_rank": reads,
        "notes": load_plan.caveats(checkpoint),
    }
    (print_json if as_json else ckpt_text.print_load_plan)(document)


@command.command()
def reshard(
    source: SourceArgument,
    target: Annotated[str, typer.Argument(metavar="DST", help="The folder to create. It must not exist.")],
    mesh: MeshOption,
    placements: RulesOption,
    keys: KeysOption = None,
    timeout: TimeoutOption = _TIMEOUT,
    as_json: JsonFlag = False,
) -> None:
    """Write a copy with these placements, for torch to load."""
    from refshard.layout.patterns import PlacementRules
    from refshard.storage.tools import reshard as resharder

    rules = PlacementRules(read_mesh(mesh), placements)
    [checkpoint] = _open([source], timeout, keys)
    with _bar("Resharding", _tensor_bytes(checkpoint), in_bytes=True) as advance:
        document = {"path": target, **vars(resharder.reshard(checkpoint, target, rules, advance))}
    (print_json if as_json else ckpt_text.print_resharded)(document)


@command.command()
def export(
    source: SourceArgument,
    target: Annotated[
        str, typer.Argument(metavar="OUT", help="The .safetensors file, or the folder, to create. It must not exist.")
    ],
    as_format: Annotated[
        ExportFormat,
        typer.Option("--format", case_sensitive=False, help="One file, or a folder that transformers loads."),
    ] = ExportFormat.SAFETENSORS,
    keys: KeysOption = None,
    prefixes: PrefixOption = None,
    renames: RenameOption = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="Cast the floating tensors, such as to bfloat16.")
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option("--max-shard-size", metavar="SIZE", help="For each file of a folder. [default: 5GB]")
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="A config.json for the folder. It gets any --dtype.")
    ] = None,
    timeout: TimeoutOption = _TIMEOUT,
    as_json: JsonFlag = False,
) -> None:
    """Write the whole tensors as safetensors: one file, or with --format hf a folder of shards and their index."""
    from refshard.storage.tools import export as exporter
    from refshard.storage.tools.renaming import Renaming

    if as_format != ExportFormat.HF and (max_shard_size is not None or config):
        raise InputError("--max-shard-size and --config are for a folder. Add --format hf.")
    renaming = Renaming(prefixes or (), renames or ())
    [chosen] = _open([source], timeout, keys)
    checkpoint = renaming.apply(chosen)
    with _bar("Exporting", _tensor_bytes(checkpoint), in_bytes=True) as advance:
        if as_format == ExportFormat.HF:
            size = exporter.DEFAULT_SHARD_SIZE if max_shard_size is None else max_shard_size
            result = exporter.export_folder(
                checkpoint, target, advance, dtype=dtype, max_shard_size=size, config=config
            )
        else:
            result = exporter.export(checkpoint, target, advance, dtype=dtype)
    kept = {entry.key for entry in checkpoint.entries.values()}
    document = {"path": target, **vars(result), "without_prefix": [key for key in chosen if key not in kept]}
    (print_json if as_json else ckpt_text.print_exported)(document)
