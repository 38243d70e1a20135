"""Records of training runs, and the judge that compares two. It needs no torch."""

from refshard.training.comparison import Comparison, TrainingFinding
from refshard.training.pipeline import compare_records

__all__ = ["Comparison", "TrainingFinding", "compare_records"]
