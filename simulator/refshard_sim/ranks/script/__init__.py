"""Launching an unchanged script on local ranks, as torchrun would. Importing this package imports no torch."""

from refshard_sim.ranks.script.ending import Ending
from refshard_sim.ranks.script.job import Job, SpawnsError
from refshard_sim.ranks.script.launch import JobResult, run_job
from refshard_sim.ranks.script.link import LauncherLink
from refshard_sim.ranks.script.running import RunningJob, warm_up

__all__ = ["Ending", "Job", "JobResult", "LauncherLink", "RunningJob", "SpawnsError", "run_job", "warm_up"]
