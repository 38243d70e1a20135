"""Plans that turn one layout into another, and what they cost."""

from refshard.redistribute.cost import redistribute_cost
from refshard.redistribute.plan import RedistributePlan, plan_redistribute
from refshard.redistribute.steps import Collective, Step
from refshard.redistribute.topology import Topology

__all__ = ["Collective", "RedistributePlan", "Step", "Topology", "plan_redistribute", "redistribute_cost"]
