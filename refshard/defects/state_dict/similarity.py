"""Comparing the structure of two state dicts."""

from collections.abc import Callable
from typing import Any

from refshard.cases.state import StateDictCase, TensorCase, paired
from refshard.defects.entry import Defect, Reach
from refshard.defects.state_dict.common import PAIR, distributed
from refshard.defects.symptom import Failure, as_replayed, exactly
from refshard.layout.mesh import Mesh
from refshard.releases import ALL_RELEASES


def _compared(test: Callable[[Any, Any], bool]) -> Callable[[StateDictCase], bool]:
    return lambda case: case.operation == "similar" and any(test(*pair) for pair in paired(case.state, case.other))


def _differ_when_distributed(first: Any, second: Any) -> bool:
    is_distributed = isinstance(first, TensorCase) and not first.is_plain
    return is_distributed and (first.shape, first.dtype) != (
        getattr(second, "shape", None),
        getattr(second, "dtype", None),
    )


def _is_copied_over(first: Any, second: Any) -> bool:
    if not (isinstance(first, TensorCase) and isinstance(second, TensorCase)) or first == second:
        return False
    return first.shape == second.shape and 0 not in first.shape and (first.dtype == second.dtype or not first.is_plain)


ENTRIES = (
    Defect(
        id="similarity-overwrites",
        area="state-dict",
        cause="_check_state_dict_similarity copies its first argument's tensors over its second's.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("the first argument's values in the second"),
        pinned=StateDictCase(1, "similar", {"w": PAIR}, {"w": TensorCase((2,), first_value=7)}),
        predicate=_compared(_is_copied_over),
    ),
    Defect(
        id="similarity-skips-distributed",
        area="state-dict",
        cause="_check_state_dict_similarity compares neither the shapes nor the dtypes of distributed tensors.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_METADATA,),
        symptom=exactly("the answer True", lambda seen, rank: True),
        pinned=StateDictCase(
            2, "similar", {"w": distributed(2, Mesh(2), "R")}, {"w": distributed(2, Mesh(2), "R", "int64")}
        ),
        predicate=_compared(_differ_when_distributed),
    ),
    Defect(
        id="similarity-wrong-kind",
        area="state-dict",
        cause="_check_state_dict_similarity raises, in place of False, when a dict or tensor faces something else.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="AttributeError: .* object has no attribute '(keys|dtype|copy_)'",
        pinned=StateDictCase(1, "similar", {"a": {}}, {"a": 1}),
        predicate=_compared(
            lambda first, second: any(
                isinstance(first, kind) and not isinstance(second, kind) for kind in (dict, TensorCase)
            )
        ),
    ),
)
