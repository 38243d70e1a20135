"""Area `gradients`: torch's backward against the dense gradient, and against the model's placements and collectives."""

from typing import TypeAlias

from hypothesis import strategies as st

from refshard.cases.ops import BackwardCase, Conversion, OpGradientCase
from refshard.defects import Defect
from refshard.releases import Release
from refshard_sim.conformance.area import Area
from refshard_sim.conformance.areas.gradients_cases import gradient_cases
from refshard_sim.conformance.areas.gradients_conversions import check_conversion, conversion_defects, conversion_script
from refshard_sim.conformance.areas.gradients_ops import check_op_gradient, op_gradient_script
from refshard_sim.conformance.check import Check
from refshard_sim.conformance.classes import layout_classes

_Case: TypeAlias = BackwardCase | OpGradientCase
_LAYOUT_CLASSES = ("uneven", "empty", "nested", "strided", "partial")


class GradientsArea(Area[_Case]):
    name = "gradients"
    classes = (*_LAYOUT_CLASSES, *map(str, Conversion), "grad_placements", "op")

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[_Case]:
        return gradient_cases(world_size)

    def world_size(self, case: _Case) -> int:
        return case.grad.mesh.world_size

    def classify(self, case: _Case) -> set[str]:
        if isinstance(case, OpGradientCase):
            return layout_classes(case.grad, *case.forward.inputs) & set(_LAYOUT_CLASSES) | {"op"}
        kinds = {str(case.call)} if case.grad_placements is None else {str(case.call), "grad_placements"}
        return layout_classes(case.grad, case.layout) & set(_LAYOUT_CLASSES) | kinds

    def defects(self, case: _Case, release: Release) -> tuple[Defect, ...]:
        return conversion_defects(case, release) if isinstance(case, BackwardCase) else super().defects(case, release)

    def check(self, case: _Case, check: Check) -> None:
        if isinstance(case, BackwardCase):
            check_conversion(case, check)
        else:
            check_op_gradient(case, check)

    def script(self, case: _Case, release: Release) -> str:
        return conversion_script(case, release) if isinstance(case, BackwardCase) else op_gradient_script(case, release)


AREA = GradientsArea()
