"""The flags with which `layout`, `redistribute` and `reads` draw, explain and trace."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from refshard.atomic_write import write_text_atomically
from refshard.cli.output import console, print_json
from refshard.cli.sharding.rank_report import print_passages
from refshard.errors import InputError
from refshard.render.trace import ElementTrace
from refshard.render.views import ValueView

SvgOption = Annotated[Path | None, typer.Option("--svg", metavar="FILE", help="Write the picture as SVG.")]
HtmlOption = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write an interactive page that needs no network.")
]
NoPictureFlag = Annotated[bool, typer.Option("--no-picture", help="Print the tables only.")]
ExplainFlag = Annotated[bool, typer.Option("--explain", help="Give the arithmetic, with these numbers.")]
ElementOption = Annotated[
    str | None, typer.Option("--element", metavar="INDEX", help="Follow one global element, such as 4,2.")
]
LocalOption = Annotated[
    str | None, typer.Option("--local", metavar="INDEX", help="Follow the element that --rank ends up with here.")
]


@dataclasses.dataclass(frozen=True)
class Showing:
    """What the user asked to see."""

    svg: Path | None
    html: Path | None
    no_picture: bool
    explain: bool
    element: str | None
    local: str | None
    as_json: bool

    def show(
        self, view: ValueView, print_tables: Callable[[], None], document: Callable[[], dict[str, object]]
    ) -> None:
        """Write the files, then print JSON, a trace, or the tables and the picture."""
        trace = self._trace(view)
        for path, draw in ((self.svg, view.svg), (self.html, view.html)):
            if path:
                write_text_atomically(path, draw())
        passages = view.passages() if self.explain else []
        if self.as_json:
            extras: dict[str, object] = {"trace": _trace_json(trace)} if trace else {}
            extras |= {"explanation": [passage._asdict() for passage in passages]} if passages else {}
            print_json(document() | extras)
            return
        if trace:
            print(trace)
        else:
            print_tables()
            if not self.no_picture:
                print()
                terminal = console()
                terminal.print(view.text(terminal.width), soft_wrap=True)
        print_passages([*passages, *view.warnings()])

    def _trace(self, view: ValueView) -> ElementTrace | None:
        if self.local is None:
            return None if self.element is None else view.trace(self.element)
        if self.element is not None:
            raise InputError("--element and --local each name an element. Give one of them.")
        if view.rank is None:
            raise InputError("--local is an index into one rank's shard. Name the rank too, like --rank 0.")
        return view.trace_local(view.rank, self.local)

    def refuse_for_many_tensors(self, rank: int | None = None) -> None:
        """Refuse the flags that are about one tensor."""
        flags = {"--svg": self.svg, "--html": self.html, "--element": self.element, "--local": self.local}
        for flag, value in {**flags, "--rank": rank, "--explain": self.explain or None}.items():
            if value is not None:
                raise InputError(
                    f"{flag} is about one tensor, and a path holds many. Give that tensor's shape instead."
                )


def _trace_json(trace: ElementTrace) -> dict[str, object]:
    return {
        "element": trace.element,
        "locations": [
            {
                "when": location.when,
                "placements": str(location.layout),
                "ranks": location.ranks,
                "local": location.local,
            }
            for location in trace.locations
        ],
        "chunk": trace.chunk and dataclasses.asdict(trace.chunk),
    }
