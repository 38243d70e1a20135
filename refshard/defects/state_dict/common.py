"""What the entries about state dicts share."""

from refshard.cases.state import TensorCase
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh

PAIR = TensorCase((2,))


def distributed(length: int, mesh: Mesh, placements: str, dtype: str = "float32") -> TensorCase:
    return TensorCase((length,), dtype, Layout((length,), mesh, placements))
