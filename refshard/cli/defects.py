"""`refshard defects`: where is torch known to be wrong?"""

import importlib.util
import textwrap
from typing import Annotated, Any

import typer

from refshard.cli.options import TorchOption
from refshard.cli.output import JsonFlag, print_json, print_table
from refshard.defects import Defect, get_defect, ledger
from refshard.errors import InputError, UnavailableError
from refshard.releases import DEFAULT_RELEASE, get_release


def command(
    defect_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Show one entry in full.")] = None,
    torch: TorchOption = DEFAULT_RELEASE,
    reproducer: Annotated[bool, typer.Option("--reproducer", help="Print the entry's torch-only script.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List where torch gives wrong data, hangs, or fails on valid input."""
    release = get_release(torch)
    if reproducer and defect_id is None:
        raise InputError("--reproducer needs an entry. Run `refshard defects` to list them, and give one's id.")
    entries = ledger(release) if defect_id is None else (get_defect(defect_id),)
    if as_json:
        script = {"reproducer": _reproducer(entries[0])} if reproducer else {}
        print_json({"torch": release.name, "defects": [_as_json(entry) | script for entry in entries]})
    elif reproducer:
        print(_reproducer(entries[0]), end="")
    elif defect_id:
        for key, value in _as_json(entries[0]).items():
            text = ", ".join(value) if isinstance(value, tuple) else value or "none known"
            print(
                textwrap.fill(text, 80, initial_indent=f"{key:<10}", subsequent_indent=" " * 10, break_on_hyphens=False)
            )
    else:
        print(f"{len(entries)} known defects in torch {release.name}. `refshard defects ID` shows one in full.\n")
        print_table(("id", "cause"), [(entry.id, entry.cause) for entry in entries])


def _as_json(entry: Defect) -> dict[str, Any]:
    fields = {name: getattr(entry, name) for name in ("id", "area", "cause", "releases", "failures", "upstream")}
    return fields | {"pinned": repr(entry.pinned)}


def _reproducer(entry: Defect) -> str:
    if importlib.util.find_spec("hypothesis") is None or importlib.util.find_spec("multiprocess") is None:
        raise UnavailableError("reproducers are written by the simulator. In a clone: pip install '.[torch]'")
    from refshard_sim.conformance.areas import get_area

    return get_area(entry.area).script(entry.pinned, get_release(entry.releases[-1]))
