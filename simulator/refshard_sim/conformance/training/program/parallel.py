"""Applying a plan to one stage's model."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from refshard.cases.training import Net, Plan, TrainingCase
from refshard_sim.conformance.training.program.modules import LanguageModel


def parallelize(model: LanguageModel, case: TrainingCase, plan: Plan, mesh: Any) -> Any:
    net = case.net
    if plan.tensor_style:
        split_tensors(model, net, plan, mesh["tensor"])
    if plan.recompute:
        recompute(model, plan)
    if plan.compiles == "blocks":
        for layer in model.blocks.values():
            layer.compile(backend="aot_eager")
    wrapped: Any = model
    if plan.data == "ddp":
        wrapped = DistributedDataParallel(
            model,
            process_group=mesh["replica"].get_group(),
            find_unused_parameters=net.has_unused and not plan.has_static_graph,
            gradient_as_bucket_view=plan.has_bucket_views,
            static_graph=plan.has_static_graph,
            bucket_cap_mb=1e-4 if plan.has_small_buckets else None,
        )
    elif plan.data == "fsdp1":
        wrapped = wrap_in_fsdp1(model, case, plan, mesh)
    elif plan.data == "fsdp2":
        apply_fsdp2(model, case, plan, mesh)
    if plan.compiles == "whole":
        wrapped.compile(backend="aot_eager")
    return wrapped


def split_tensors(model: LanguageModel, net: Net, plan: Plan, mesh: Any) -> None:
    is_local = plan.tensor_style == "local"
    between = Shard(1) if plan.splits_sequence else Replicate()
    rowwise = RowwiseParallel(output_layouts=between, use_local_output=is_local)
    if model.embedding is not None:
        kind = ColwiseParallel if plan.embedding_dim else RowwiseParallel
        style = kind(input_layouts=Replicate(), output_layouts=between, use_local_output=is_local)
        parallelize_module(model.embedding, mesh, style)
    for layer in model.blocks.values():
        block: Any = layer.block
        colwise = ColwiseParallel(input_layouts=between, use_local_output=is_local or block.activation == "attention")
        parallelize_module(layer, mesh, {"up": colwise, "down": rowwise})
        if block.norm:
            replicate(layer.get_submodule("norm"), plan, mesh)
        if block.scale:
            replicate(layer.get_submodule("scale"), plan, mesh)
        if block.has_unused:
            distribute_module(layer.unused, mesh)
    if model.head is not None:
        logits = Shard(2) if plan.splits_loss else Replicate()
        style = ColwiseParallel(input_layouts=between, output_layouts=logits, use_local_output=not plan.splits_loss)
        parallelize_module(model.head, mesh, style)
    if net.is_tied:
        model.head.weight = model.embedding.weight


def replicate(module: nn.Module, plan: Plan, mesh: Any) -> None:
    """Make a module's parameters DTensors too, since optimizers and clipping take only those of one mesh together."""
    if plan.splits_sequence:
        parallelize_module(module, mesh, SequenceParallel(use_local_output=plan.tensor_style == "local"))
    elif plan.tensor_style == "local":
        distribute_module(
            module,
            mesh,
            input_fn=lambda module, inputs, mesh: DTensor.from_local(inputs[0], mesh, [Replicate()]),
            output_fn=lambda module, output, mesh: output.to_local(),
        )
    else:
        distribute_module(module, mesh)


def recompute(model: LanguageModel, plan: Plan) -> None:
    options: dict[str, Any] = {"use_reentrant": plan.recompute == "reentrant"}
    if plan.recompute == "selective":
        kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, kept)
    if plan.recomputes_outside:
        model.call = functools.partial(checkpoint, **options)
    else:
        for key, layer in model.blocks.items():
            model.blocks[key] = checkpoint_wrapper(layer, checkpoint_fn=functools.partial(checkpoint, **options))


def units_of(model: LanguageModel, net: Net, plan: Plan) -> list[Any]:
    """What FSDP wraps inside the root, in the order in which their forward passes begin."""
    units: list[Any] = []
    if plan.units != "root":
        for layer in model.blocks.values():
            units.append(layer)
            if plan.units == "layers":
                units += [layer.up, layer.down]
            elif plan.units == "pairs":
                units.append([layer.up, layer.down])
    if plan.units == "layers" and not net.is_tied:
        units = [unit for unit in (model.embedding, *units, model.head) if unit is not None]
    return units


def wrap_in_fsdp1(model: LanguageModel, case: TrainingCase, plan: Plan, mesh: Any) -> Any:
    units, options = units_of(model, case.net, plan), {}
    if plan.replicas == 1:
        strategy, mesh = "FULL_SHARD" if plan.reshard else "SHARD_GRAD_OP", mesh["shard"]
    elif plan.shards == 1:
        strategy, mesh = "NO_SHARD", mesh["replica"]
    else:
        strategy, mesh = "HYBRID_SHARD" if plan.reshard else "_HYBRID_SHARD_ZERO2", mesh["replica", "shard"]
    if case.precision in ("float32", "bfloat16"):
        narrow, wide = getattr(torch, case.precision), getattr(torch, case.dtype)
        options["mixed_precision"] = fsdp.MixedPrecision(narrow, wide if plan.reduces_wide else narrow)
    if plan.offloads:
        options["cpu_offload"] = fsdp.CPUOffload(offload_params=True)
    if plan.prefetch in ("forward", "both"):
        options["forward_prefetch"] = True
    if plan.prefetch in ("backward", "both"):
        options["backward_prefetch"] = fsdp.BackwardPrefetch.BACKWARD_POST
    return fsdp.FullyShardedDataParallel(
        model,
        device_mesh=mesh,
        device_id=next(model.parameters()).device,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=CustomPolicy(lambda module: module in units),
        use_orig_params=not plan.flattens,
        **options,
    )


def shard_of(parameter: Any, plan: Plan) -> Any:
    """The placement that FSDP2 is to give a parameter: by columns where those divide evenly, else by rows."""
    is_cut = isinstance(parameter, DTensor) and parameter.placements[0].is_shard(1)
    return Shard(int(parameter.ndim == 2 and parameter.shape[1] % (plan.shards * (plan.tensor if is_cut else 1)) == 0))


def apply_fsdp2(model: LanguageModel, case: TrainingCase, plan: Plan, mesh: Any) -> None:
    units = units_of(model, case.net, plan)
    options = {"mesh": mesh["replica", "shard"] if plan.replicas > 1 else mesh["shard"]}
    if case.precision in ("float32", "bfloat16"):
        narrow, wide = getattr(torch, case.precision), getattr(torch, case.dtype)
        options["mp_policy"] = fsdp.MixedPrecisionPolicy(narrow, wide if plan.reduces_wide else narrow)
    if plan.offloads:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=case.device == "cuda")
    if plan.shard_dim:
        options["shard_placement_fn"] = lambda parameter: shard_of(parameter, plan)
    for unit in reversed(units):
        fsdp.fully_shard(unit, reshard_after_forward=plan.reshard, **options)
    fsdp.fully_shard(model, **options)
    if plan.prefetch:
        order = [model, *(unit[0] if isinstance(unit, list) else unit for unit in units)]
        for at, unit in enumerate(order):
            if plan.prefetch != "backward":
                unit.set_modules_to_forward_prefetch(order[at + 1 : at + 3])
            if plan.prefetch != "forward":
                unit.set_modules_to_backward_prefetch(order[1:at][:-3:-1])
