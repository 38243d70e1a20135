"""Following a script that starts its ranks with `torch.multiprocessing.spawn`.

A fork of rank 0 runs the script as far as that call, once and unwatched, as the parent that it is. Each rank then
becomes one of its children: it imports the script afresh, and calls the function on a copy of the arguments.
"""

import io
import multiprocessing.spawn
import os
import pickle
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from refshard.errors import UnavailableError
from refshard.text import counted
from refshard_sim.ranks.processes import describe_exit
from refshard_sim.ranks.script.ending import Ending, ending_by_exception
from refshard_sim.ranks.script.job import Job
from refshard_sim.ranks.sites import Site, stack_from

_POLL_SECONDS = 0.02
USE_TORCHRUN = (
    "Have it call its ranks' function itself where RANK is set, with the numbers in RANK, LOCAL_RANK and WORLD_SIZE, "
    "as for torchrun."
)


class Spawn(NamedTuple):
    """What a parent gives its children."""

    preparation: dict[str, Any]
    env: dict[str, str]
    call: bytes

    def become_child(self) -> None:
        rank = int(os.environ["RANK"])
        os.environ.update(self.env)
        multiprocessing.spawn.prepare(self.preparation)
        function, args = pickle.loads(self.call)
        function(rank, *args)


def on_spawn(instead: Callable[..., object]) -> None:
    """Send calls of `start_processes` to `instead`, until there is a process group. Later ones start helpers."""
    module: Any = sys.modules["torch.multiprocessing.spawn"]
    original = module.start_processes

    def start_processes(*args: Any, **kwargs: Any) -> object:
        return (original if torch.distributed.is_initialized() else instead)(*args, **kwargs)

    module.start_processes = torch.multiprocessing.start_processes = start_processes


def await_parent(job: Job, file: Path, run_script: Callable[[], None]) -> Spawn | Ending:
    """The parent's call, or how it ended without one that can be followed."""
    if os.environ["RANK"] == "0":
        if not (parent := os.fork()):
            _be_parent(job, file, run_script)
        code = os.waitstatus_to_exitcode(os.waitpid(parent, 0)[1])
        if not file.exists():
            publish(file, Ending("crash", describe_exit(code)))
    while not file.exists():
        time.sleep(_POLL_SECONDS)
    found: Spawn | Ending = pickle.loads(file.read_bytes())
    return found


def publish(file: Path, value: object) -> None:
    """Write a file that no reader finds half written."""
    staged = file.with_name(f"{file.name}.{os.getpid()}")
    staged.write_bytes(pickle.dumps(value))
    staged.replace(file)


def _be_parent(job: Job, file: Path, run_script: Callable[[], None]) -> NoReturn:
    for name in job.environment(0, 0, "cpu").keys() - {*job.env, "CUDA_VISIBLE_DEVICES"}:
        os.environ.pop(name, None)
    before = dict(os.environ)
    # What the parent draws reaches the ranks as plain values, which must be the same in every run.
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)

    def hand_over(
        fn: object,
        args: object = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> NoReturn:
        try:
            call = _pickled((fn, args), start_method)
            _check_count(job, nprocs)
            preparation = multiprocessing.spawn.get_preparation_data("rank")
            preparation["authkey"] = bytes(preparation["authkey"])
            changed = {name: value for name, value in os.environ.items() if before.get(name) != value}
            publish(file, Spawn(preparation, changed, call))
        except UnavailableError as error:
            publish(file, Ending("unavailable", str(error), Site(stack_from(sys._getframe()))))
        os._exit(0)

    try:
        on_spawn(hand_over)
        run_script()
        ending = Ending("finished")
    except BaseException as error:
        ending = ending_by_exception(error)
    try:
        only_as_rank = f"The script starts ranks only if it is one itself. {USE_TORCHRUN}"
        publish(file, Ending("unavailable", only_as_rank) if ending.ok else ending)
    finally:
        os._exit(0)


def _check_count(job: Job, nprocs: int) -> None:
    if job.nnodes > 1:
        raise UnavailableError("the script starts its own ranks, which are followed on one host only. Ask for one.")
    if nprocs != job.nproc:
        raise UnavailableError(
            f"the script starts {counted(nprocs, 'rank')} itself, where this run has {job.nproc}. "
            f"Its own number takes --nproc {nprocs}, and the reference of a comparison takes one rank. So count them "
            "with torch.cuda.device_count(), or change the argument that does with --reference-set."
        )


class _Copier(pickle.Pickler):
    def persistent_id(self, value: object) -> None:
        if isinstance(value, torch.nn.Parameter):  # What the parent drew would pass for loaded, and have to be equal.
            raise UnavailableError(
                "the script hands a model to the ranks that it starts, so how that got its values was not seen. Make "
                "the model inside the ranks' function."
            )
        if isinstance(value, torch.Tensor) and not value.is_cuda and value.is_shared():
            raise pickle.PicklingError("they share a tensor's memory")


def _pickled(call: object, start_method: str) -> bytes:
    buffer = io.BytesIO()
    try:
        if start_method == "fork":
            raise pickle.PicklingError("they are forks")
        _Copier(buffer).dump(call)
    except (pickle.PicklingError, RuntimeError, TypeError, AttributeError) as error:
        raise UnavailableError(
            f"the script starts its own ranks, which cannot be followed: {error}. {USE_TORCHRUN} Under Lightning, "
            "strategy='ddp' does that."
        ) from None
    return buffer.getvalue()
