"""Launch lines as people paste them, each read by its launcher's own code. Importing this package imports no torch."""

from refshard_sim.ranks.launchers.jobs import job_from_line, on_ranks
from refshard_sim.ranks.launchers.line import names_a_program

__all__ = ["job_from_line", "names_a_program", "on_ranks"]
