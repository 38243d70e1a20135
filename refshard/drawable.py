"""Lets layouts, plans and arrays draw and explain themselves, in a notebook or anywhere else."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refshard.render.any_view import ElementTrace, IndexLike, ValueView


class Drawable:
    """A value that has a picture. Where a method takes a `rank`, that keeps the buffers or numbers to one rank."""

    def _view(self, rank: int | None = None) -> "ValueView":
        # The renderer is built on the classes that inherit from this one, so it can only be loaded on use.
        from refshard.render.any_view import view_of

        return view_of(self, rank)

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def to_text(self, *, rank: int | None = None, width: int = 80) -> str:
        """The picture that the command line draws, without colour."""
        return self._view(rank).text(width).plain

    def to_svg(self, *, rank: int | None = None) -> str:
        """The picture as an SVG document."""
        return self._view(rank).svg()

    def to_html(self, *, rank: int | None = None) -> str:
        """The picture and the explanation as one interactive page, which needs no network."""
        return self._view(rank).html()

    def explain(self, *, rank: int | None = None) -> str:
        """The arithmetic behind the result, and any defect of torch's that this case meets."""
        return self._view(rank).explanation(80)

    def trace_element(self, element: "IndexLike") -> "ElementTrace":
        """Follow one global element: its ranks and local index, at each step of a plan.

        >>> from refshard import Layout, Mesh
        >>> print(Layout((5, 3), Mesh((2, 2)), "S(0),R").trace_element((4, 2)))
        Element 4,2
          held as S(0),R: ranks 2, 3 at local 1,2
        """
        return self._view().trace(element)

    def trace_local(self, rank: int, local: "IndexLike") -> "ElementTrace":
        """The reverse: follow the element that `rank` has at index `local`, once any plan has run."""
        return self._view().trace_local(rank, local)
