"""The views of redistributes and loads. They stand apart so that showing a layout loads no planner."""

from refshard.reads.plan import ReadPlan
from refshard.redistribute.plan import RedistributePlan
from refshard.render import pictures
from refshard.render.explain_plan import explain_redistribute
from refshard.render.explain_reads import explain_reads
from refshard.render.scene import Picture, Room
from refshard.render.steps import redistribute_picture
from refshard.render.trace import ElementTrace, IndexLike, trace_reads, trace_redistribute
from refshard.render.views import ValueView
from refshard.render.wording import Passage, defect_warnings


class RedistributeView(ValueView):
    def __init__(self, plan: RedistributePlan, rank: int | None) -> None:
        super().__init__(plan.dst, max(plan.src.mesh.world_size, plan.dst.mesh.world_size), rank)
        self._plan = plan

    def picture(self, room: Room) -> Picture:
        return redistribute_picture(self._plan, room, self.rank)

    def passages(self) -> list[Passage]:
        return explain_redistribute(self._plan, self.rank)

    def warnings(self) -> list[Passage]:
        return defect_warnings(self._plan.defects, self._plan.release.name)

    def trace(self, element: IndexLike) -> ElementTrace:
        return trace_redistribute(self._plan, element)


class ReadsView(ValueView):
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
