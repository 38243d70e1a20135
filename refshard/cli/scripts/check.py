"""`refshard check`: does any setting that should not matter change what my script trains?"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from refshard.atomic_write import write_text_atomically
from refshard.cli.output import (
    JsonFlag,
    interruptible,
    print_json,
    reader_may_leave,
    require_folder_for,
    require_simulator,
)
from refshard.errors import InputError
from refshard.grid.file import read_grid, read_words
from refshard.grid.searching import read_shard, search, share_of
from refshard.grid.wording import describe_results, junit_xml
from refshard.render.grid_page import draw_grid
from refshard.text import printable


def command(
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="The script and its axes.")] = Path("refshard.toml"),
    args: Annotated[
        list[str] | None, typer.Option("--args", metavar="ARGS", help="More arguments for every run, quoted.")
    ] = None,
    is_exhaustive: Annotated[bool, typer.Option("--all", help="Run every combination, not just every pair.")] = False,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run the I-th of N shares, counting from 1.")] = "1/1",
    steps: Annotated[int | None, typer.Option(metavar="N", help="Optimizer steps, in place of the file's.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail for a warning, or a stale acceptance.")] = False,
    only_lists: Annotated[bool, typer.Option("--list", help="Print each planned command, and run none.")] = False,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a JUnit report.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with the whole grid.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare a script's settings with their first choices, and shrink each failure to the fewest that cause it.

    The script starts in FILE's folder. The combinations that run have every pair of choices between them.
    """
    grid, share = read_grid(file), read_shard(shard)
    more = tuple(word for text in args or () for word in read_words(text, "--args"))
    options = {**grid.options, **({} if steps is None else {"steps": steps}), **({"strict": True} if strict else {})}
    grid = replace(grid, options=options)
    if only_lists and (junit or html):
        raise InputError("--list runs nothing, so there is no report for --junit or --html. Leave one out.")
    for report in (junit, html):
        require_folder_for(report)
    require_simulator("check")
    from refshard_sim.watch.check import comparing

    with interruptible(), comparing(grid, more, sys.stderr) as comparer:
        if only_lists:
            commands = {one: comparer.command(one) for one in share_of(grid, is_exhaustive, share)[0]}
            listed = [{"choices": grid.named(one), "command": line} for one, line in commands.items()]
            lines = [printable(text) for one, line in commands.items() for text in (f"# {grid.title(one)}", line)]
            return _print({"combinations": listed} if as_json else None, lines)
        results = search(grid, comparer, is_exhaustive, share, lambda line: print(f"refshard: {line}", file=sys.stderr))
    lines = describe_results(results)
    _print(results.to_json() if as_json else None, lines, tells_why=results.exit_status == 2)
    if junit:
        write_text_atomically(junit, junit_xml(results, str(file)))
    if html:
        write_text_atomically(html, draw_grid(results))
    raise typer.Exit(results.exit_status)


def _print(document: object, lines: list[str], tells_why: bool = False) -> None:
    with reader_may_leave():
        if document is None:
            print("\n".join(lines))
            return
        print_json(document)
        if tells_why:
            print("refshard: " + "\n".join(lines), file=sys.stderr)
