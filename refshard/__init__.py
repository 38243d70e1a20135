"""An independent reference model of PyTorch's sharding. It never imports torch."""

from refshard.errors import InputError, RefshardError, UnavailableError, UnsupportedError
from refshard.layout import Layout, Mesh, Partial, Placement, Replicate, Shard, StridedShard, parse_mesh, parse_shape
