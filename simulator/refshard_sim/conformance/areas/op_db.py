"""The `op-db` area, for one call at a time. Its cases come from torch, so `op_db.sample` draws them."""

from collections.abc import Set

from hypothesis import strategies as st

from refshard.cases.aten import AtenCall
from refshard.releases import Release
from refshard_sim.conformance.area import Area
from refshard_sim.conformance.check import Check
from refshard_sim.conformance.op_db.checking import check_on_ranks
from refshard_sim.conformance.op_db.drawing import CLASSES, classes_of
from refshard_sim.conformance.op_db.script import script_for
from refshard_sim.conformance.op_db.trial import enter


class OpDbArea(Area[AtenCall]):
    name = "op-db"
    classes = CLASSES

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[AtenCall]:
        return st.nothing()

    def world_size(self, case: AtenCall) -> int:
        return case.mesh.size

    def classify(self, case: AtenCall) -> Set[str]:
        return set(classes_of(case))

    def check(self, case: AtenCall, check: Check) -> None:
        enter(check_on_ranks(check.worlds, case), check)

    def script(self, case: AtenCall, release: Release) -> str:
        return script_for(case)


AREA = OpDbArea()
