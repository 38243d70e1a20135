"""Arrays that hold every rank's shard in one process: moving them, computing on them, and checking rules with them."""

from refshard.arrays.dist_array import DistArray, distribute, from_locals
from refshard.arrays.rule_check import check_rule
from refshard.arrays.rule_search import Counterexample
from refshard.arrays.tracing import Trace, TraceEvent, trace

__all__ = ["Counterexample", "DistArray", "Trace", "TraceEvent", "check_rule", "distribute", "from_locals", "trace"]
