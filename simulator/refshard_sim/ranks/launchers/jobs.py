"""From a launch line to a job."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from refshard.errors import InputError, warn
from refshard.text import counted, quoted
from refshard_sim.ranks.launchers.accelerate import degrees_for
from refshard_sim.ranks.launchers.asking import ask
from refshard_sim.ranks.launchers.launch import DEFAULT_RANKS, Hosts, Launch
from refshard_sim.ranks.launchers.line import LAUNCHERS, Command, read_command, split_line
from refshard_sim.ranks.processes import MAX_RANKS, check_world_size
from refshard_sim.ranks.script import Job

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def job_from_line(
    line: str | os.PathLike[str],
    args: Sequence[str] = (),
    *,
    nproc: int | None = None,
    nnodes: int | None = None,
    module: bool = False,
    device: str | None = None,
    env: Mapping[str, str] | None = None,
) -> Job:
    """The job that a line would start, with all of its hosts on this one.

    `line` is a script, a launch line, or the first word of one, and `args` are the words after it. With `module`, it
    comes after `python -m`. `nproc` and `nnodes` say what the line leaves open, and must not contradict it.
    """
    if nproc is not None:
        check_world_size(nproc)
    if nnodes is not None and not (isinstance(nnodes, int) and nnodes > 0):
        raise InputError(f"Cannot split the ranks over {quoted(nnodes)} hosts. Give a whole number from 1 up.")
    if module:
        words = [sys.executable, "-m", *os.fspath(line).split()]
    else:
        words = split_line(line) if isinstance(line, str) else [os.fspath(line)]
    command = read_command([*words, *args])
    if command.folder and os.path.realpath(command.folder) != os.path.realpath(os.path.dirname(sys.executable)):
        warn(f"the ranks run in {sys.executable}, and not with the packages that belong to {quoted(command.folder)}.")
    command = command._replace(env={**(env or {}), **command.env})
    hosts = Hosts(nproc, nnodes, _count_gpus(command.env))
    if command.is_launcher:
        if not (hosts.gpus or nproc):  # The line may have been pasted with its variable before our own name.
            hosts = hosts._replace(gpus=_count_gpus(os.environ))
        launch = ask(command, hosts)
        _check_count(launch, hosts, LAUNCHERS[command.program].count_flag)
        command = _started_by(launch, command)
        nproc, nnodes = launch.per_node * launch.nnodes, launch.nnodes
    else:
        launch, nnodes = Launch([], 0), nnodes or 1
        nproc = nproc or (hosts.gpus * nnodes if hosts.gpus else DEFAULT_RANKS)
        if hosts.gpus and hosts.gpus * nnodes < nproc:
            raise InputError(f"The line's {_VISIBLE} has too few GPUs for --nproc {nproc}. Leave one of the two out.")
    gpus = _count_gpus(command.env)
    if nnodes > 1:  # Real GPUs are shared out among the hosts.
        command.env.pop(_VISIBLE, None)
    return Job(
        command.program,
        tuple(command.args),
        nproc,
        nnodes,
        command.module,
        device or ("cpu" if gpus == 0 else None),
        gpus=gpus,
        env=command.env,
        local_rank_flag=launch.local_rank_flag,
        place_variables=launch.place_variables,
    )


def on_ranks(job: Job, nproc: int) -> Job:
    """The same line on one host with `nproc` ranks. It keeps the launcher's variables, and so the framework's path."""
    env = job.env if nproc == job.nproc else {**job.env, **degrees_for(job.env, nproc)}
    return replace(job, nproc=nproc, nnodes=1, gpus=None, env=env)


def _count_gpus(env: Mapping[str, str]) -> int | None:
    listed = env.get(_VISIBLE)
    return None if listed is None else sum(gpu.strip() not in ("", "-1") for gpu in listed.split(","))


def _check_count(launch: Launch, hosts: Hosts, flag: str) -> None:
    nproc = launch.per_node * launch.nnodes
    starts = f"The line starts {counted(nproc, 'rank')} on {counted(launch.nnodes, 'host')}"
    for option, asked, found in (("--nnodes", hosts.nnodes, launch.nnodes), ("--nproc", hosts.nproc, nproc)):
        if asked not in (None, found):
            raise InputError(f"{starts}, but {option} is {asked}. Leave {option} out, and set {flag} in the line.")
    if not 1 <= nproc <= MAX_RANKS:
        raise InputError(f"{starts}, and from 1 to {MAX_RANKS} can run here. Change its {flag}, or its hosts.")


def _started_by(launch: Launch, outer: Command) -> Command:
    command = read_command(launch.command, searches_path=True)
    if command.is_launcher:
        raise InputError(f"The line has each rank start {command.program} again. Give just one of the two launchers.")
    return command._replace(env={**outer.env, **launch.env, **command.env})
