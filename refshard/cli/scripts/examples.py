"""`refshard examples`: write out the files that the manual's commands use."""

import os
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from refshard.errors import InputError
from refshard.text import printable, quoted


def command(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The folder to create.")] = Path("examples"),
) -> None:
    """Write the manual's example scripts and models to a new folder.

    Example: refshard examples && refshard compare --nproc 4 examples/missing_all_reduce.py
    """
    if os.path.lexists(folder):
        raise InputError(f"{quoted(str(folder))} exists. Remove it, or name another folder.")
    examples = [entry for entry in resources.files("refshard_examples").iterdir() if entry.is_file()]
    folder.mkdir(parents=True)
    for example in examples:
        (folder / example.name).write_bytes(example.read_bytes())
    print(printable(f"Wrote {len(examples)} files to {folder}."))
