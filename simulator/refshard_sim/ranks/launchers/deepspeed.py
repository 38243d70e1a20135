"""`deepspeed`, with its hostfile."""

import base64
import importlib
import json
import os
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from refshard.errors import InputError
from refshard_sim.ranks.launchers.launch import Hosts, Launch, Launcher, command_for

_PLACE_VARIABLES = {
    **{name: name for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")},
    "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "CROSS_RANK": "GROUP_RANK",
    "CROSS_SIZE": "GROUP_WORLD_SIZE",
}


def _read(_: str, words: list[str], hosts: Hosts) -> Launch:
    runner = importlib.import_module("deepspeed.launcher.runner")
    args = runner.parse_args(words)
    if args.autotuning:
        raise InputError("--autotuning starts jobs of its own. Leave it out, and give the config that it chose.")
    if args.module and args.no_python:
        raise InputError("deepspeed takes --module or --no_python, and not both.")
    has_ssh = not getattr(args, "no_ssh", False)
    slots = _slots_of_hosts(runner, args, hosts)
    if len(sizes := set(map(len, slots))) != 1:
        raise InputError(
            f"The line gives its hosts {[*map(len, slots)]} ranks, and each local host takes the same number. Give "
            "--num_gpus, or as many slots of each host."
        )
    env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, slots[0]))}
    if len(slots) > 1 and has_ssh:
        env |= _exports(runner)
    command = command_for(args.user_script, args.user_args, args.module, args.no_python)
    flag = "" if args.no_local_rank else "--local_rank"
    return Launch(command, sizes.pop(), len(slots), env, flag, _PLACE_VARIABLES)


def _slots_of_hosts(runner: Any, args: Any, hosts: Hosts) -> list[list[int]]:
    """Run the launcher as far as its first process, as a host does that reaches no other."""
    nnodes = args.num_nodes if args.num_nodes > 0 else hosts.nnodes or 1
    gpus = hosts.gpus_of_each(nnodes)
    if nnodes > 1 and not os.path.isfile(args.hostfile):  # It is on the cluster.
        runner.fetch_hostfile = lambda _: {f"host-{node}": gpus for node in range(nnodes)}
    named = re.findall(r"\d+", f"{args.include.partition(':')[2]},{os.environ.get('CUDA_VISIBLE_DEVICES', '')}")
    runner.get_accelerator().device_count = lambda: max([gpus, *(int(slot) + 1 for slot in named)])
    started: list[str] = []

    def start(command: list[str], **_: object) -> object:
        started.extend(command)
        return SimpleNamespace(wait=lambda: 0, returncode=0)

    args.no_ssh, args.node_rank, args.master_addr = True, 0, "127.0.0.1"
    runner.parse_args, runner.subprocess = lambda _: args, SimpleNamespace(Popen=start)
    runner.main()
    world = next(word for word in started if word.startswith("--world_info=")).partition("=")[2]
    return list(json.loads(base64.urlsafe_b64decode(world)).values())


def _exports(runner: Any) -> dict[str, str]:
    """What the launcher sends along to other hosts."""
    files = [Path(folder, runner.DEEPSPEED_ENVIRONMENT_NAME) for folder in runner.DEEPSPEED_ENVIRONMENT_PATHS]
    lines = [line.partition("=") for file in files if file.is_file() for line in file.read_text().splitlines()]
    path = os.pathsep.join(filter(None, (os.getcwd(), os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": path} | {name.strip(): value.strip() for name, equals, value in lines if equals}


LAUNCHER = Launcher(
    "deepspeed", ("deepspeed", "deepspeed.pt", "ds", "-m deepspeed.launcher.runner"), "--num_gpus", _read
)
