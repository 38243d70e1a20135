"""What torch declines on purpose, with an error that says so."""

from collections.abc import Iterator

from refshard.cases.training import Plan, TrainingCase, stage_layers
from refshard.parallel.tensors import tensors_of, units_of


def refusals(case: TrainingCase) -> list[str]:
    """A regular expression for each error that the case may rightly end in."""
    return [pattern for plan in case.plans for pattern in _under(case, plan)]


def _under(case: TrainingCase, plan: Plan) -> Iterator[str]:
    if plan.data.startswith("fsdp") and any(block.scale == "scalar" for block in case.net.blocks):
        yield "doesn't support scalar parameters"
    if plan.flattens and any(
        len({tensor.is_frozen for tensor in unit}) > 1 for unit in units_of(case.net, plan).values()
    ):
        yield "Must flatten tensors with uniform `requires_grad`|has both parameters with requires_grad=True and False"
    if plan.data == "ddp" and any(
        all(tensor.is_frozen or tensor.is_buffer for tensor in tensors_of(case.net, plan) if tensor.layer in layers)
        for layers in stage_layers(case.net, plan)
    ):
        yield "DistributedDataParallel is not needed when a module doesn't have any parameter that requires a gradient"
    if plan.data == "fsdp2" and plan.tensor_style and not isinstance(plan.reshard, bool):
        yield "Resharding to smaller mesh is not supported for DTensor parameters"
    if plan.shard_dim and not isinstance(plan.reshard, bool):
        yield r"Resharding the Shard\(1\) parameter \S+ to \d+ ranks after forward requires dim 0"
    if case.has_full_state and plan.offloads and case.net.has_buffers:
        yield "Multiple devices found"
    if case.kernel == "fused" and case.optimizer != "AdamW" and (plan.data == "fsdp2" or plan.tensor_style):
        yield r"aten._fused_\w+.default does not have a sharding strategy registered"
