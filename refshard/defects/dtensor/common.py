"""What the entries about distributing and redistributing share."""

from refshard.cases.layouts import RedistributeCase
from refshard.defects.symptom import Failure
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh

# Once one step leaves a shard of the wrong length, the next collective is mismatched, with any of these results.
WRONG_LENGTHS = (Failure.WRONG_DATA, Failure.ERROR, Failure.CRASH, Failure.HANG)
LENGTH_ERRORS = (
    "narrow|Expected cond to be True|must be non-negative|negative output size|index out of range|out of bounds"
    "|shapes cannot be multiplied"  # from the op that the redistribute was for
)


def pinned_redistribute(
    shape: tuple[int, ...], mesh: Mesh, src: str, dst: str, dtype: str = "float32"
) -> RedistributeCase:
    return RedistributeCase(Layout(shape, mesh, src), Layout(shape, mesh, dst), dtype)
