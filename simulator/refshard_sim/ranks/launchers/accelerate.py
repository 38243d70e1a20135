"""`accelerate launch`, with its config file."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from refshard.errors import InputError, UnavailableError
from refshard_sim import standin
from refshard_sim.ranks.launchers.launch import Hosts, Launch, Launcher, command_for

_DEGREE = re.compile(r"PARALLELISM_CONFIG_\w+_SIZE|MEGATRON_LM_\w+(_DEGREE|_PARALLEL_SIZE)")
_HAS_PLAN = "ACCELERATE_USE_PARALLELISM_CONFIG"
_SHARDS = "PARALLELISM_CONFIG_DP_SHARD_SIZE"


def degrees_for(env: Mapping[str, str], nproc: int) -> dict[str, str]:
    """The parallel plan that accelerate keeps in `env`, made plain data parallelism on `nproc` ranks."""
    degrees = {name: str(nproc if name == _SHARDS else 1) for name in env if _DEGREE.fullmatch(name)}
    # It refuses a plan that leaves FSDP nothing to shard over, but takes FSDP on one rank with no plan.
    return degrees | {_HAS_PLAN: "false"} if nproc == 1 and _HAS_PLAN in env else degrees


def _read(program: str, words: list[str], hosts: Hosts) -> Launch:
    if not program.endswith("launch"):
        if words[:1] != ["launch"]:
            raise InputError("Of accelerate's commands only `accelerate launch` starts a script. Give that line.")
        words = words[1:]
    launch: Any = importlib.import_module("accelerate.commands.launch")
    builders: Any = importlib.import_module("accelerate.utils.launch")
    args = launch.launch_command_parser().parse_args(words)
    standin.install(hosts.gpus_of_each(1))  # Without a count, it takes one rank in all for each GPU.
    args.machine_rank, args.main_process_ip, args.main_process_port = 0, "127.0.0.1", 29500
    builders.is_port_in_use = lambda *_: False
    # Its own code chooses among these, each of which would build an environment and then start processes.
    built: list[tuple[Mapping[str, str], int]] = []
    launch.multi_gpu_launcher = lambda _: built.append((builders.prepare_multi_gpu_env(args), args.num_processes))
    launch.deepspeed_launcher = lambda _: built.append(_with_deepspeed(builders, args))
    launch.simple_launcher = lambda _: built.append(_simple(builders, args))
    launch.tpu_launcher = launch.tpu_pod_launcher = launch.sagemaker_launcher = _refuse
    launch.launch_command(args)
    ((env, nproc),) = built
    nnodes = args.num_machines if nproc > 1 else 1
    command = command_for(args.training_script, args.training_script_args, args.module, args.no_python)
    changed = {name: str(value) for name, value in env.items() if os.environ.get(name) != value}
    changed.pop("ACCELERATE_CPU_AFFINITY", None)  # It asks the driver which cores are near each GPU.
    return Launch(command, nproc // nnodes, nnodes, changed)


def _with_deepspeed(builders: Any, args: Any) -> tuple[Mapping[str, str], int]:
    if importlib.util.find_spec("deepspeed") is None:
        raise UnavailableError(f"The line asks for DeepSpeed, which {sys.executable} cannot import. Install it there.")
    return builders.prepare_deepspeed_cmd_env(args)[1], args.num_processes


def _simple(builders: Any, args: Any) -> tuple[Mapping[str, str], int]:
    """The environment and the ranks of its simple launcher: one, whatever `--num_processes` says, unless by mpirun."""
    nproc, args.mpirun_hostfile = args.num_processes if args.mpirun_hostfile else 1, None
    return builders.prepare_simple_launcher_cmd_env(args)[1], nproc


def _refuse(*_: object) -> NoReturn:
    raise InputError("The line launches on TPUs or SageMaker. Give it a config for GPUs on the local machine.")


LAUNCHER = Launcher(
    "accelerate",
    ("accelerate", "accelerate-launch", "-m accelerate.commands.launch", "-m accelerate.commands.accelerate_cli"),
    "--num_processes",
    _read,
)
