"""A dtype that came with a pasted spec is used, unless an argument says otherwise, which is refused."""

from refshard.dtypes import DType, as_dtype
from refshard.errors import InputError
from refshard.layout.layout import Layout


class Unspecified(str):
    """A default that the caller has not chosen, and that a paste may therefore replace."""


FLOAT32 = Unspecified("float32")


def agreed_dtype(dtype: object, *layouts: Layout) -> DType:
    """The one dtype that the argument `dtype` and the layouts' pasted specs name."""
    pasted = [layout.pasted_dtype for layout in layouts if layout.pasted_dtype is not None]
    agreed = pasted[0] if pasted and isinstance(dtype, Unspecified) else as_dtype(dtype)
    for stated in pasted:
        if stated != agreed:
            raise InputError(
                f"a pasted spec says {stated.name}, but the dtype is also given as {agreed.name}. "
                "Make them agree, or give only the spec's placements."
            )
    return agreed


def without_dtype(layout: Layout) -> Layout:
    """`layout` for an array or a plan, which has a dtype of its own and may change it."""
    if layout.pasted_dtype is None:
        return layout
    return Layout.from_splits(layout.shape, layout.mesh, layout.placements, layout.splits)
