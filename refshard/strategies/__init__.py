"""Hypothesis strategies for layouts, and for small models with plans to train them.

They lean to hard cases, and shrink to plain ones.
"""

from refshard.strategies.choices import one_in, pick
from refshard.strategies.sharding import dtypes, layout_pairs, layouts, meshes, shapes
from refshard.strategies.training import nets, plans, training_cases

__all__ = ["dtypes", "layout_pairs", "layouts", "meshes", "nets", "one_in", "pick", "plans", "shapes", "training_cases"]
