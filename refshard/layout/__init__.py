"""Meshes, placements and layouts: which elements each rank owns."""

from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.notation import parse_mesh, parse_shape
from refshard.layout.placements import Partial, Placement, Replicate, Shard, StridedShard

__all__ = ["Layout", "Mesh", "Partial", "Placement", "Replicate", "Shard", "StridedShard", "parse_mesh", "parse_shape"]
