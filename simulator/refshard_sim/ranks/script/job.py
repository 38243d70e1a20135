"""What to launch, and the environment in which torchrun would launch it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from refshard.errors import InputError, UnavailableError
from refshard.text import counted, quoted, suggestion
from refshard_sim.ranks.processes import check_world_size
from refshard_sim.ranks.sharing import sharing_variables
from refshard_sim.views import View

Device = Literal["stand-in", "cpu", "cuda"]
"""What the ranks run on: the CPU standing in for CUDA, the plain CPU, or real GPUs."""

_DEVICE_CHOICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Job:
    """A script, its arguments, and the ranks to run it on."""

    script: str
    args: tuple[str, ...] = ()
    nproc: int = 1
    """The ranks of all hosts together."""
    nnodes: int = 1
    module: bool = False
    """Whether `script` is a module's name, as for `python -m`."""
    device: str | None = None
    """None stands in for CUDA, "cpu" does not, and "cuda" takes real GPUs if NCCL can join the ranks on them."""
    wrapper: str | None = None
    """`module:function`. Each rank runs the script inside the context manager `function(link, options)`."""
    options: object = None
    preload: tuple[str, ...] = ()
    """Modules to import once, before the ranks fork. They must not start threads or CUDA."""
    gpus: int | None = None
    """How many GPUs the stand-in gives each host. By default, one for each of its ranks."""
    stdin: bool = False
    """Whether the ranks share this process's standard input, as torchrun's do. Otherwise theirs is empty."""
    view: View | None = None
    """The files that the ranks and their children see. Without one, they write to the real files."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables for the ranks, over this process's own. Those that give a rank its place come over both."""
    local_rank_flag: str = ""
    """An option that each rank gets before `args`, with its local rank as the value."""
    place_variables: Mapping[str, str] | None = None
    """For another launcher than torchrun: the variables that give a rank its place, each with torchrun's name."""
    spawns: bool = False
    """Whether the ranks are the children of the script's `torch.multiprocessing.spawn`."""
    shares_gpus: bool = False
    """Whether all of its hosts have the same real GPUs."""

    def __post_init__(self) -> None:
        check_world_size(self.nproc)
        if not isinstance(self.nnodes, int) or self.nnodes < 1 or self.nproc % self.nnodes:
            raise InputError(
                f"Cannot split {counted(self.nproc, 'rank')} over {quoted(self.nnodes)} hosts: each host takes the "
                "same number of ranks. Give a number of hosts that divides the number of ranks."
            )
        if self.device not in (None, *_DEVICE_CHOICES):
            raise InputError(f"Unknown device {quoted(self.device)}. {suggestion(str(self.device), _DEVICE_CHOICES)}")
        if not self.module and not os.path.isfile(self.script):
            raise InputError(f"{quoted(self.script)} is not a file. Give the path of a Python script.")
        for name, value in self.env.items():
            if not (isinstance(name, str) and isinstance(value, str) and name) or "=" in name or "\0" in name + value:
                raise InputError(f"Cannot set the variable {quoted(name)} to {quoted(value)}: give a name and text.")

    def environment(self, rank: int, port: int, device: Device) -> dict[str, str]:
        """The job's variables, those that its launcher sets for a rank, and the GPUs that its host has."""
        per_node = self.nproc // self.nnodes
        node, local_rank = divmod(rank, per_node)
        given = {**os.environ, **self.env}
        listed = given.get("CUDA_VISIBLE_DEVICES")
        gpus = listed.split(",") if listed else list(map(str, range(self.nproc)))
        variables = {
            "RANK": rank,
            "WORLD_SIZE": self.nproc,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": per_node,
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": self.nnodes,
            "ROLE_NAME": self.env.get("ROLE_NAME", "default"),
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": self.nproc,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "TORCHELASTIC_RUN_ID": self.env.get("TORCHELASTIC_RUN_ID", "none"),
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": self.env.get("TORCHELASTIC_MAX_RESTARTS", 0),
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": given.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }
        if self.place_variables is not None:
            variables = {name: variables[meaning] for name, meaning in self.place_variables.items()}
        first = 0 if self.shares_gpus else node * per_node
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first:][:per_node]) if device == "cuda" else ""
        variables |= sharing_variables(rank) if self.shares_gpus else {}
        return {**self.env} | {name: str(value) for name, value in variables.items()}


class SpawnsError(UnavailableError):
    """A job's script starts its own ranks. The same job with `spawns` follows them."""

    NOTE = (
        "The script starts its own ranks, which were followed. What it does before that call is not checked, and "
        "what it does after it is not run."
    )

    def __init__(self, message: str, job: Job) -> None:
        super().__init__(message)
        self.job = job
