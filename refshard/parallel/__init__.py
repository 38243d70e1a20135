"""What a plan does to a small model: the shards on each rank, the collectives of a step, and what torch refuses."""

from refshard.parallel.collectives import step_collectives, why_not_predicted
from refshard.parallel.refusals import refusals
from refshard.parallel.shards import Holding, holdings
from refshard.parallel.tensors import ModelTensor, tensors_of

__all__ = ["Holding", "ModelTensor", "holdings", "refusals", "step_collectives", "tensors_of", "why_not_predicted"]
