"""A private view of the disk for each run, so that it leaves the user's files alone. This imports no torch."""

from refshard_sim.views.view import View, ViewSnapshot
from refshard_sim.views.workspace import Workspace

__all__ = ["View", "ViewSnapshot", "Workspace"]
