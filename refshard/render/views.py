"""The one way in: a `View` gives every picture, explanation and trace of a layout, an array or a plan."""

import abc
from typing import TYPE_CHECKING, cast

from refshard.defects import LayoutCase, matching
from refshard.dtypes import DTYPES, DType
from refshard.errors import InputError
from refshard.layout.integers import as_int
from refshard.layout.layout import Layout
from refshard.reads.plan import ReadPlan
from refshard.redistribute.plan import RedistributePlan
from refshard.releases import DEFAULT_RELEASE
from refshard.render import page, pictures, svg, terminal
from refshard.render.explain_layout import explain_layout
from refshard.render.explain_plan import explain_redistribute
from refshard.render.explain_reads import explain_reads
from refshard.render.scene import PAGE, TERMINAL, Picture, Room
from refshard.render.trace import ElementTrace, IndexLike, global_index, trace_layout, trace_reads, trace_redistribute
from refshard.render.wording import Passage, defect_warnings, format_passages

if TYPE_CHECKING:
    from rich.text import Text

    from refshard.arrays import DistArray


class View(abc.ABC):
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
        return svg.draw_picture(self.picture(PAGE))

    def html(self) -> str:
        return page.draw_page(self.picture(PAGE), [*self.warnings(), *self.passages()])


class LayoutView(View):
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


class RedistributeView(View):
    def __init__(self, plan: RedistributePlan, rank: int | None) -> None:
        super().__init__(plan.dst, max(plan.src.mesh.world_size, plan.dst.mesh.world_size), rank)
        self._plan = plan

    def picture(self, room: Room) -> Picture:
        return pictures.redistribute_picture(self._plan, room, self.rank)

    def passages(self) -> list[Passage]:
        return explain_redistribute(self._plan, self.rank)

    def warnings(self) -> list[Passage]:
        return defect_warnings(self._plan.defects, self._plan.release.name)

    def trace(self, element: IndexLike) -> ElementTrace:
        return trace_redistribute(self._plan, element)


class ReadsView(View):
    def __init__(self, plan: ReadPlan, rank: int | None) -> None:
        super().__init__(plan.wanted, plan.wanted.mesh.world_size, rank)
        self._plan = plan

    def picture(self, room: Room) -> Picture:
        return pictures.reads_picture(self._plan, room, self.rank)

    def passages(self) -> list[Passage]:
        return explain_reads(self._plan, self.rank)

    def warnings(self) -> list[Passage]:
        return defect_warnings(self._plan.defects, self._plan.release.name)

    def trace(self, element: IndexLike) -> ElementTrace:
        return trace_reads(self._plan, element)


def view_of(value: object, rank: int | None = None) -> View:
    """The view for any `Drawable`."""
    if isinstance(value, Layout):
        return LayoutView(value, rank)
    if isinstance(value, RedistributePlan):
        return RedistributeView(value, rank)
    if isinstance(value, ReadPlan):
        return ReadsView(value, rank)
    return ArrayView(cast("DistArray", value), rank)
