"""Timing real collectives, fitting links to them, and testing cost models on redistributes that the fit never saw."""

from refshard_sim.calibration.run import Calibration, calibrate

__all__ = ["Calibration", "calibrate"]
