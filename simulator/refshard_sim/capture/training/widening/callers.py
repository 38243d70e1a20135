"""Who is told a tensor's real dtype, and who its nominal one."""

import sys

from refshard_sim.standin.tensors import TRACERS

_LOADERS = ("torch._utils.", "torch.storage", "torch.serialization", "torch.multiprocessing", "safetensors")
"""A dtype that these name says what some bytes mean."""

_TOLD_THE_TRUTH = (
    *_LOADERS,
    *TRACERS,
    *(
        "refshard_sim.",
        "torch._tensor.",
        "torch._tensor_str",
        "torch._refs",
        "torch._prims",
        "torch._decomp",
        "torch._meta_registrations",
    ),
    *("torch.distributed.tensor", "torch.distributed.checkpoint", "torch.distributed._shard"),
    # These compare tensors with others that autograd has made, which may lack their label.
    *("torch.distributed.distributed_c10d", "torch.utils.checkpoint"),
    "torch.distributed.pipelining._utils.validate_tensor_metadata",
)
_CASTS_FOR_THE_SCRIPT = ("refshard_sim.standin.tensors", "refshard_sim.capture.training.nests")
_GO_BETWEENS = ("torch.overrides", "refshard_sim.standin.patching", "refshard_sim.capture.training.widening")


def caller(*passing_over: str) -> str:
    """The function that has called torch, after its module's name."""
    frame, passing_over = sys._getframe(2), passing_over + _GO_BETWEENS
    while True:
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        if frame.f_back is None or not (name.endswith(".__torch_function__") or name.startswith(passing_over)):
            return name
        frame = frame.f_back


def is_told_the_truth() -> bool:
    name = caller()
    return name.startswith(_TOLD_THE_TRUTH) and not name.startswith(_CASTS_FOR_THE_SCRIPT)


def is_loader() -> bool:
    return caller("refshard_sim.").startswith(_LOADERS)
