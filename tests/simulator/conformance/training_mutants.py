"""Faults in torch's parallel training, each of which a default run of the area `training` must report."""

from tests.simulator.conformance.faults import Fault, around, result

FSDP2 = "torch.distributed.fsdp._fully_shard"
FSDP1 = "torch.distributed.fsdp"
STAGE = "torch.distributed.pipelining.stage:_PipelineStageBase"
TENSOR = "torch.distributed.tensor"
STATE = "torch.distributed.checkpoint.state_dict"


def last_uneven_row_lost(copy_in, gradients, packed, world_size):
    gradients = [each.clone() for each in gradients]
    for each in gradients:
        if len(each) % world_size:
            each[-1] = 0
    return copy_in(gradients, packed, world_size)


def not_averaged_over_replicas(factors, scatter_group, reduce_group, *args, **kwargs):
    import torch.distributed as dist

    *rest, reduce_op = factors(scatter_group, reduce_group, *args, **kwargs)
    return *rest, reduce_op if reduce_group is None else dist.ReduceOp.MAX


def gathered_twice(unshard, group, *args, **kwargs):
    import torch
    import torch.distributed as dist

    if not group.is_unsharded and group._all_gather_result is None and hasattr(group.mesh_info, "shard_process_group"):
        dist.all_reduce(torch.zeros(1, device=group.device), group=group.mesh_info.shard_process_group)
    return unshard(group, *args, **kwargs)


def earlier_shard_overwritten(accumulate, state, handle, gradient):
    vars(handle.flat_param).pop("_saved_grad_shard", None)
    return accumulate(state, handle, gradient)


def local_norm_halved(norm):
    return norm / 2


def pads_in_front(get_shard, tensor, rank, world_size):
    shard, padding = get_shard(tensor, rank, world_size)
    return shard.roll(padding), padding


def always_silent(forward, module, *args, **kwargs):
    """Once no_sync has been entered, it stays so."""
    module.require_backward_grad_sync &= not getattr(module, "was_silent", False)
    module.was_silent = not module.require_backward_grad_sync
    return forward(module, *args, **kwargs)


def bucket_views_summed(original):
    def init(module, *args, **kwargs):
        original(module, *args, **kwargs)
        if module.gradient_as_bucket_view:
            module.register_comm_hook(module.process_group, sum_bucket)

    return init


def sum_bucket(group, bucket):
    import torch.distributed as dist

    return dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future().then(lambda done: done.value()[0])


def one_more_microbatch(scale, stage, factor):
    return scale(stage, factor + 1 if hasattr(stage.submod, "unshard") else factor)


def second_microbatch_has_the_firsts_target(compute, schedule, stage, output, targets, index, *args, **kwargs):
    targets = targets and [targets[0], targets[0], *targets[2:]]
    return compute(schedule, stage, output, targets, index, *args, **kwargs)


def biased_output_is_off(original):
    def prepare(layouts, is_local, module, outputs, mesh):
        outputs = original(layouts, is_local, module, outputs, mesh)
        return outputs if getattr(module, "bias", None) is None else outputs * 1.001

    return staticmethod(prepare)


def norm_gradient_unreduced(inner, parameter, gradient):
    """Sequence parallelism leaves it Partial, and FSDP2 must sum it."""
    return gradient._local_tensor if hasattr(gradient, "placements") else inner(parameter, gradient)


def uneven_logits_unscaled(backward, *args, **kwargs):
    gradient, shape = backward(*args, **kwargs), next(each for each in args if type(each).__name__ == "Size")
    return gradient * 1.01 if shape[-1] % gradient.shape[-1] else gradient


def rates_not_loaded(load, model, optimizers, state, info):
    rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
    load(model, optimizers, state, info)
    for optimizer, rate in zip(optimizers, rates):
        optimizer.param_groups[0]["lr"] = rate


def flattened_moments_zeroed(state):
    return {key: value * 0 if key.endswith(("exp_avg", "momentum_buffer")) else value for key, value in state.items()}


def buffers_reset(load, model, state, info):
    outcome = load(model, state, info)
    for buffer in model.buffers():
        buffer.fill_(1)
    return outcome


FAULTS = {
    "FSDP2 loses the last row of an uneven gradient": around(
        f"{FSDP2}._fsdp_collectives:foreach_reduce_scatter_copy_in", last_uneven_row_lost
    ),
    "HSDP takes the largest of its replicas": around(
        f"{FSDP2}._fsdp_collectives:_get_gradient_divide_factors", not_averaged_over_replicas
    ),
    "FSDP2 sends one collective too many": around(f"{FSDP2}._fsdp_param_group:FSDPParamGroup.unshard", gathered_twice),
    "FSDP1 forgets what it has accumulated": around(
        f"{FSDP1}._runtime_utils:_accumulate_sharded_grad", earlier_shard_overwritten
    ),
    "FSDP1 clips by half the norm": result(f"{FSDP1}.fully_sharded_data_parallel:_get_grad_norm", local_norm_halved),
    "FSDP1 pads its last shard in front": Fault(
        f"{FSDP1}._flat_param:FlatParamHandle._get_shard",
        lambda original: staticmethod(lambda *args: pads_in_front(original, *args)),
    ),
    "DDP never syncs again after no_sync": around("torch.nn.parallel:DistributedDataParallel.forward", always_silent),
    "DDP sums its bucket views": Fault("torch.nn.parallel:DistributedDataParallel.__init__", bucket_views_summed),
    "a pipeline miscounts its microbatches under FSDP2": around(f"{STAGE}.scale_grads", one_more_microbatch),
    "a pipeline pairs a microbatch with another's target": around(
        "torch.distributed.pipelining.schedules:_PipelineSchedule._maybe_compute_loss",
        second_microbatch_has_the_firsts_target,
    ),
    "a row-wise layer with a bias is 0.1% off": Fault(
        f"{TENSOR}.parallel.style:RowwiseParallel._prepare_output_fn",
        biased_output_is_off,
    ),
    "FSDP2 leaves a sequence-parallel gradient unreduced": around(
        f"{FSDP2}._fsdp_param:FSDPParam._get_grad_inner_tensor", norm_gradient_unreduced
    ),
    "loss parallelism is 1% off on uneven logits": around(
        f"{TENSOR}.parallel.loss:_nll_loss_and_log_softmax_backward", uneven_logits_unscaled
    ),
    "a load keeps the new learning rate": around(f"{STATE}:_load_optim_state_dict", rates_not_loaded),
    "a flattened save has no moments": result(f"{STATE}:_flatten_optim_state_dict", flattened_moments_zeroed),
    "a load resets buffers": around(f"{STATE}:_load_model_state_dict", buffers_reset),
}
