"""A rank's side of `assert_trains_alike`: the script that calls the function in the file that it is given."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from refshard_sim.bridge.patching import intercept
from refshard_sim.ranks.shipping import unpack_call


def _unless_ready(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """`init_process_group`, skipped if there is a group. A function written for torchrun calls it itself."""
    if not dist.is_initialized():
        original(*args, **kwargs)


if __name__ == "__main__":
    train, arguments = unpack_call(Path(sys.argv[1]).read_bytes())
    dist.init_process_group()
    intercept(dist, "init_process_group", _unless_ready)
    train(*arguments)
