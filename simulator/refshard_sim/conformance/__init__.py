"""Three-sided checks of the meaning, the model and real torch, on generated cases."""

from refshard_sim.conformance.report import AreaReport, ConformReport
from refshard_sim.conformance.runner import conform

__all__ = ["AreaReport", "ConformReport", "conform"]
