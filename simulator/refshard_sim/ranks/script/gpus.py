"""Placing a job's ranks on this host's real GPUs."""

from dataclasses import replace

from refshard_sim.ranks import sharing
from refshard_sim.ranks.processes import fork_server
from refshard_sim.ranks.script.job import Job


def placed_on_gpus(job: Job) -> Job | None:
    """The job as it can run on them, or None. With too few, its ranks are split into hosts that all have the same."""
    present, listed = fork_server(0, job.env).count_gpus(), job.env.get("CUDA_VISIBLE_DEVICES")
    gpus = present if listed is None else min(present, len(listed.split(",")))
    if gpus >= job.nproc:
        return job
    if not gpus or job.spawns or not sharing.can_share_gpus(present):
        return None
    per_host = max(count for count in range(1, gpus + 1) if job.nproc // job.nnodes % count == 0)
    return replace(job, nnodes=job.nproc // per_host, shares_gpus=True)
