"""Arrays that hold every rank's shard in one process: moving them and computing on them."""

from refshard.arrays.dist_array import DistArray, distribute, from_locals
from refshard.arrays.tracing import Trace, TraceEvent, trace

__all__ = ["DistArray", "Trace", "TraceEvent", "distribute", "from_locals", "trace"]
