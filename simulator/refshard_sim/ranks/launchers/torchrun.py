"""`torchrun`, and the older `torch.distributed.launch`."""

import importlib
import os
import sys

from refshard.errors import InputError
from refshard_sim.ranks.launchers.launch import Hosts, Launch, Launcher

_OLDER = "-m torch.distributed.launch"


def _read(program: str, words: list[str], hosts: Hosts) -> Launch:
    run = importlib.import_module("torch.distributed.run")
    # These variables are torchrun's own defaults, so the line comes over them.
    if hosts.nproc:
        os.environ.setdefault("PET_NPROC_PER_NODE", "gpu")
    os.environ.setdefault("PET_NNODES", str(hosts.nnodes or 1))
    args = (importlib.import_module("torch.distributed.launch") if program == _OLDER else run).parse_args(words)
    if getattr(args, "virtual_local_rank", False):
        raise InputError("Local ranks all see their host's GPUs. Leave --virtual-local-rank out of the line.")
    fewest, most = run.parse_min_max_nnodes(args.nnodes)
    nnodes = hosts.nnodes if hosts.nnodes and fewest <= hosts.nnodes < most else most
    if args.nproc_per_node in ("gpu", "auto"):
        args.nproc_per_node = str(hosts.gpus_of_each(nnodes))
    args.log_dir, args.logs_specs, args.numa_binding = os.devnull, None, None
    config, entry, rest = run.config_from_args(args)
    flag = "" if run.get_use_env(args) else rest.pop(-len(args.training_script_args) - 1).partition("=")[0]
    env = {
        "ROLE_NAME": config.role,
        "TORCHELASTIC_RUN_ID": config.run_id,
        "TORCHELASTIC_MAX_RESTARTS": str(config.max_restarts),
    }
    return Launch(
        [entry if isinstance(entry, str) else sys.executable, *rest], config.nproc_per_node, nnodes, env, flag
    )


LAUNCHER = Launcher("torch", ("torchrun", "-m torch.distributed.run", _OLDER), "--nproc-per-node", _read)
