"""An independent reference model of PyTorch's sharding. It never imports torch."""

from refshard.arrays import DistArray, distribute, from_locals
from refshard.errors import InputError, RefshardError, UnavailableError, UnsupportedError
from refshard.layout import Layout, Mesh, Partial, Placement, Replicate, Shard, StridedShard, parse_mesh, parse_shape
from refshard.reads import plan_reads
from refshard.redistribute import Collective, Topology, plan_redistribute, redistribute_cost
