"""Ranks as local processes, joined by real Gloo on loopback. Importing this package imports no torch."""

from refshard_sim.ranks.outcome import Outcome, RankError, RankFailure
from refshard_sim.ranks.pool import Pool, shared_pool

__all__ = ["Outcome", "Pool", "RankError", "RankFailure", "shared_pool"]
