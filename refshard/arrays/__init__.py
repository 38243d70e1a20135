"""Arrays that hold every rank's shard in one process, and the transport that moves them."""

from refshard.arrays.dist_array import DistArray, distribute, from_locals

__all__ = ["DistArray", "distribute", "from_locals"]
