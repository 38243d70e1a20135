"""A `ValueView` gives every picture, explanation and trace of one value.

What only a flag asks for is imported on use, to keep `refshard layout` quick.
"""

import abc
from typing import TYPE_CHECKING

from refshard.defects import LayoutCase, matching
from refshard.dtypes import DTYPES, DType
from refshard.errors import InputError
from refshard.layout.integers import as_int
from refshard.layout.layout import Layout
from refshard.releases import DEFAULT_RELEASE
from refshard.render import pictures, terminal
from refshard.render.scene import PAGE, TERMINAL, Picture, Room
from refshard.render.trace import ElementTrace, IndexLike, global_index, trace_layout
from refshard.render.wording import Passage, defect_warnings, format_passages

if TYPE_CHECKING:
    from rich.text import Text

    from refshard.arrays import DistArray


class ValueView(abc.ABC):
    """Shows one value. With a `rank`, pictures and explanations keep to that rank."""

    def __init__(self, result: Layout, world_size: int, rank: int | None) -> None:
        self._result = result
        self.rank = None if rank is None else as_int(rank, "rank")
        if self.rank is not None and not 0 <= self.rank < world_size:
            raise InputError(f"rank {rank} is outside the world of mesh {result.mesh}. Use 0 to {world_size - 1}.")

    @abc.abstractmethod
    def picture(self, room: Room) -> Picture: ...

    @abc.abstractmethod
    def passages(self) -> list[Passage]: ...

    @abc.abstractmethod
    def warnings(self) -> list[Passage]: ...

    @abc.abstractmethod
    def trace(self, element: IndexLike) -> ElementTrace: ...

    def trace_local(self, rank: int, local: IndexLike) -> ElementTrace:
        """The trace of the element that ends up on `rank` at `local`."""
        return self.trace(global_index(self._result, rank, local))

    def explanation(self, width: int) -> str:
        return format_passages([*self.passages(), *self.warnings()], width)

    def text(self, width: int) -> "Text":
        if as_int(width, "width") < 1:
            raise InputError(f"width is {width}, but a picture needs 1 column or more. Try 80.")
        return terminal.draw_frames(self.picture(TERMINAL).frames, width)

    def svg(self) -> str:
        from refshard.render.svg import draw_picture

        return draw_picture(self.picture(PAGE))

    def html(self) -> str:
        from refshard.render.page import draw_page

        return draw_page(self.picture(PAGE), [*self.warnings(), *self.passages()])


class LayoutView(ValueView):
    def __init__(
        self, layout: Layout, rank: int | None, dtype: DType = DTYPES["float32"], torch: str = DEFAULT_RELEASE
    ) -> None:
        super().__init__(layout, layout.mesh.world_size, rank)
        self.layout, self.dtype, self.torch = layout, dtype, torch
        cases = [LayoutCase(layout, dtype.name, scatter) for scatter in (False, True)]
        self.defects = tuple(dict.fromkeys(defect for case in cases for defect in matching(case, torch)))

    def picture(self, room: Room) -> Picture:
        return pictures.layout_picture(self.layout, room, self.rank)

    def passages(self) -> list[Passage]:
        from refshard.render.explain_layout import explain_layout

        return explain_layout(self.layout, self.rank, self.torch)

    def warnings(self) -> list[Passage]:
        return defect_warnings(self.defects, self.torch)

    def trace(self, element: IndexLike) -> ElementTrace:
        return trace_layout(self.layout, element)


class ArrayView(LayoutView):
    def __init__(self, array: "DistArray", rank: int | None) -> None:
        super().__init__(array.layout, rank, array.dtype, array.torch)
        self._array = array

    def picture(self, room: Room) -> Picture:
        return pictures.array_picture(self._array, room, self.rank)
