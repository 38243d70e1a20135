"""The `op-db` area, for one call at a time. Its cases come from torch, so `op_db.sample` draws them."""

from collections.abc import Hashable, Iterable, Set

from hypothesis import strategies as st

from refshard.cases.aten import AtenCall
from refshard.defects import Defect, matching
from refshard.releases import Release
from refshard_sim.conformance.area import Area
from refshard_sim.conformance.check import Check
from refshard_sim.conformance.op_db.checking import check_on_ranks
from refshard_sim.conformance.op_db.drawing import CLASSES, classes_of
from refshard_sim.conformance.op_db.script import script_for
from refshard_sim.conformance.op_db.simpler import simpler_calls
from refshard_sim.conformance.op_db.trial import CallMismatch, CallTrial, Case, enter


def _call_of(case: Case) -> AtenCall:
    return case.call if isinstance(case, CallTrial) else case


class OpDbArea(Area[Case]):
    name = "op-db"
    classes = CLASSES

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[Case]:
        return st.nothing()

    def world_size(self, case: Case) -> int:
        return _call_of(case).mesh.size

    def classify(self, case: Case) -> Set[str]:
        return set(classes_of(_call_of(case)))

    def key(self, case: Case) -> str:
        return repr((case, [operand.values for operand in _call_of(case).operands]))

    def defects(self, case: Case, release: Release) -> tuple[Defect, ...]:
        return matching(_call_of(case), release)

    def check(self, case: Case, check: Check) -> None:
        enter(case if isinstance(case, CallTrial) else check_on_ranks(check.worlds, case), check)

    def signature(self, check: Check) -> Hashable:
        first = check.unexcused[0]
        return first.finding if isinstance(first, CallMismatch) else super().signature(check)

    def simpler(self, case: Case) -> Iterable[Case]:
        return simpler_calls(_call_of(case))

    def script(self, case: Case, release: Release) -> str:
        return script_for(_call_of(case))


AREA = OpDbArea()
