"""Noticing where a script meets one of the ledger's silent defects of parallel training. Nothing here runs an op."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor.parallel
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import checkpoint

from refshard.defects.training.entry import RELEASES
from refshard_sim.bridge.patching import replace, wrap
from refshard_sim.bridge.private import RELEASE, private


def watch_for_silent_defects(tell: Callable[[str], None]) -> None:
    """`tell` gets each entry's id once, for the rest of the process's life."""
    if RELEASE.name in RELEASES:
        _DefectWatcher(tell).install()


class _DefectWatcher:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell, self._told = tell, set[str]()
        self._groups, self._handles, self._once_frozen = (weakref.WeakSet[Any]() for _ in range(3))
        self._reduced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Each stage's first gradient, if a schedule has finished with it since the optimizer's last step."""

    def install(self) -> None:
        wrap("pipelining.stage:_PipelineStageBase.perform_reduce_grad", self._reduce)
        wrap("pipelining.stage:_PipelineStageBase.scale_grads", self._scale)
        wrap("pipelining.stage:stage_backward_input", self._split_backward)
        wrap("pipelining.stage:PipelineStage._post_metadata_inference_cleanup", self._clean_up)
        wrap("tensor.parallel.style:SequenceParallel._replicate_module_fn", self._replicate)
        wrap("fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.lazy_init", _noting_in(self._groups))
        wrap("fsdp._flat_param:FlatParamHandle.init_flat_param_attributes", _noting_in(self._handles))
        wrap("fsdp._state_dict_utils:_post_load_state_dict_hook", self._after_load)
        replace(F, "rrelu", F.rrelu, self._rrelu)
        register_optimizer_step_pre_hook(self._before_step)

    def _meet(self, defect: str) -> None:
        if defect not in self._told:
            self._told.add(defect)
            self._tell(defect)

    def _reduce(self, original: Callable[..., None], stage: Any, factor: int) -> None:
        original(stage, factor)
        if (gradient := _first_gradient(stage)) is not None:
            self._reduced[id(stage)] = gradient

    def _scale(self, original: Callable[..., None], stage: Any, factor: int) -> None:
        if factor != 1 and (gradient := _first_gradient(stage)) is not None:
            if self._reduced.get(id(stage)) is gradient:
                name = "rescales-accumulated-gradients" if stage.has_backward else "evaluation-rescales-gradients"
                self._meet(f"pipeline-{name}")
            self._reduced[id(stage)] = gradient
        original(stage, factor)

    def _clean_up(self, original: Callable[..., None], stage: Any) -> None:
        is_waiting = id(stage) in self._reduced
        original(stage)
        if is_waiting and _first_gradient(stage) is None:
            self._meet("pipeline-evaluation-drops-gradients")
        module, has_run = stage.submod, stage._inference_mode is private("pipelining._utils:InferenceMode.DYNAMIC")
        if has_run and stage.has_backward and isinstance(module, DistributedDataParallel) and module.static_graph:
            self._meet("static-graph-after-shape-inference")

    def _after_load(self, original: Callable[..., None], module: Any, *args: Any) -> None:
        original(module, *args)
        with torch._C.DisableTorchFunction():
            if (handle := module._handle) and _goes_on_from_a_copy(handle):
                self._meet("fsdp1-unsharded-offload-drops-the-load")

    def _split_backward(
        self, original: Callable[..., Any], outputs: Any, gradients: Any, inputs: Any, weights: Any
    ) -> Any:
        weights = list(weights)
        if any(weight.requires_grad for weight in weights) and not any(map(_needs_gradient, inputs)):
            self._meet("zero-bubble-after-frozen-stage")
        shards = {id(param.sharded_param) for group in self._groups for param in group.fsdp_params}
        if any(id(weight) in shards and weight.requires_grad for weight in weights):
            self._meet("zero-bubble-with-resharding")
        return original(outputs, gradients, inputs, iter(weights))

    def _replicate(self, original: Callable[..., None], style: Any, name: str, module: Any, mesh: Any) -> None:
        if [*module.parameters()] and not any(map(_needs_gradient, module.parameters())):
            self._once_frozen.add(module)
        original(style, name, module, mesh)

    def _rrelu(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except checkpoint._StopRecomputationError:
            self._meet("rrelu-under-recomputation")
            raise

    def _before_step(self, optimizer: Any, *_: object) -> None:
        self._reduced.clear()
        with torch._C.DisableTorchFunction():
            for defect in self._at_a_step(optimizer):
                self._meet(defect)

    def _at_a_step(self, optimizer: Any) -> Iterator[str]:
        if any(parameter.grad is not None for module in self._once_frozen for parameter in module.parameters()):
            yield "sequence-parallel-unfreezes"
        gathered = [param.sharded_param for group in self._groups if group.is_unsharded for param in group.fsdp_params]
        for handle in self._handles:
            if handle.uses_sharded_strategy and not handle.needs_unshard():
                gathered += handle.flat_param._params or [handle.flat_param]
        stepped = (
            {id(parameter) for group in optimizer.param_groups for parameter in group["params"]} if gathered else set()
        )
        if any(id(parameter) in stepped and parameter.grad is not None for parameter in gathered):
            yield "fsdp2-stale-after-evaluation" if self._groups else "fsdp1-stale-after-evaluation"
        states = getattr(optimizer, "state", None)
        counts = (
            [state.get("step") for state in states.values() if isinstance(state, dict)]
            if isinstance(states, dict)
            else []
        )
        counts = [count for count in counts if torch.is_tensor(count)]
        if len(set(map(id, counts))) < len(counts) and type(optimizer).__module__.startswith("torch.optim"):
            yield "flat-parameter-shares-its-step"


def _first_gradient(stage: Any) -> Any:
    return next((parameter.grad for parameter in stage.submod.parameters() if parameter.grad is not None), None)


def _goes_on_from_a_copy(handle: Any) -> bool:
    """Whether the parameters that a load has written lie outside the offloaded weights that FSDP1 will use."""
    if handle.uses_sharded_strategy or not (handle._offload_params and handle._use_orig_params):
        return False
    flat = handle.flat_param
    return bool(flat._params[0].untyped_storage().data_ptr() != flat._local_shard.untyped_storage().data_ptr())


def _needs_gradient(value: Any) -> bool:
    return bool(getattr(value, "requires_grad", False))


def _noting_in(seen: weakref.WeakSet[Any]) -> Callable[..., Any]:
    def note(original: Callable[..., Any], owner: Any) -> Any:
        seen.add(owner)
        return original(owner)

    return note
