"""All that `Drawable` uses of the renderer: the one module here that a lower layer may import."""

from typing import TYPE_CHECKING, cast

from refshard.layout.layout import Layout
from refshard.layout.pasted import FLOAT32, agreed_dtype
from refshard.reads.plan import ReadPlan
from refshard.redistribute.plan import RedistributePlan
from refshard.render.plan_views import ReadsView, RedistributeView
from refshard.render.trace import ElementTrace as ElementTrace
from refshard.render.trace import IndexLike as IndexLike
from refshard.render.views import ArrayView, LayoutView
from refshard.render.views import ValueView as ValueView

if TYPE_CHECKING:
    from refshard.arrays import DistArray


def view_of(value: object, rank: int | None = None) -> ValueView:
    """The view for any `Drawable`."""
    if isinstance(value, Layout):
        return LayoutView(value, rank, agreed_dtype(FLOAT32, value))
    if isinstance(value, RedistributePlan):
        return RedistributeView(value, rank)
    if isinstance(value, ReadPlan):
        return ReadsView(value, rank)
    return ArrayView(cast("DistArray", value), rank)
