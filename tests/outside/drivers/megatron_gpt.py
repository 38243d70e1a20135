"""A Megatron-Core GPT with local layers, under any of its parallel plans. It is right unless given a `--fault`."""

import argparse
import os
import sys

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

VOCABULARY, LENGTH, MICROBATCH = 64, 8, 2
FAULTS = ("embedding-not-reduced", "norms-not-reduced", "never-gathered", "experts-divided-by-copies")
vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16.1 has a NameError without Transformer Engine.


def parse_options():
    parser = argparse.ArgumentParser()
    for name, default in {"tp": 1, "pp": 1, "ep": 1, "chunks": None, "experts": None, "layers": 2, "batch": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("bf16", "tie", "gated", "dist-opt", "overlap", "cpu-init", "save"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--fault", choices=FAULTS)
    return parser.parse_args()


def make_config(options):
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    gated = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu, "num_query_groups": 2}
    experts = {"num_moe_experts": options.experts, "moe_token_dispatcher_type": "alltoall", "moe_aux_loss_coeff": 0.01}
    return TransformerConfig(
        num_layers=options.layers,
        hidden_size=16,
        num_attention_heads=4,
        add_bias_linear=not options.experts,
        tensor_model_parallel_size=options.tp,
        sequence_parallel=options.tp > 1,
        pipeline_model_parallel_size=options.pp,
        virtual_pipeline_model_parallel_size=options.chunks,
        expert_model_parallel_size=options.ep,
        use_cpu_initialization=options.cpu_init,
        bf16=options.bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        finalize_model_grads_func=finalize_model_grads,
        **(gated if options.gated else {}),
        **(experts if options.experts else {}),
    )


def make_chunk(options, config, chunk):
    stage = {} if chunk is None else {"vp_stage": chunk}
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(options.experts),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, **stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, **stage),
        share_embeddings_and_output_weights=options.tie,
        **stage,
    ).cuda()
    settings = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=options.dist_opt,
        overlap_grad_reduce=options.overlap,
        overlap_param_gather=options.overlap,
        bucket_size=1024,
    )
    return DistributedDataParallel(config, settings, Float16Module(config, gpt) if options.bf16 else gpt)


def plant(fault, model):
    """None of these changes what one rank does."""
    if fault == "embedding-not-reduced":
        sys.modules[finalize_model_grads.__module__]._allreduce_word_embedding_grads = lambda *_, **__: None
    elif fault == "norms-not-reduced":
        for name, parameter in model.named_parameters():
            if "final_layernorm" in name:
                parameter.sequence_parallel = False
    elif fault == "never-gathered":
        model.disable_forward_pre_hook(param_sync=False)
    elif fault == "experts-divided-by-copies":
        for buckets in model.expert_parallel_bucket_groups:
            for bucket in buckets.buckets:
                bucket.gradient_scaling_factor = 1 / parallel_state.get_expert_data_parallel_group().size()


def forward_step(batches, model):
    tokens = next(batches).cuda()
    positions = torch.arange(LENGTH, device="cuda").expand(len(tokens), -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    losses = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {})


def main():
    options = parse_options()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(
        options.tp, options.pp, options.chunks, expert_model_parallel_size=options.ep
    )
    dp, dp_rank = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
    seed = 1 + 1000 * parallel_state.get_pipeline_model_parallel_rank()
    torch.manual_seed(seed)
    model_parallel_cuda_manual_seed(seed)

    config = make_config(options)
    models = [make_chunk(options, config, chunk) for chunk in (range(options.chunks) if options.chunks else [None])]
    if options.overlap:
        config.no_sync_func = [model.no_sync for model in models] if options.chunks else models[0].no_sync
    settings = {"use_distributed_optimizer": options.dist_opt, "overlap_param_gather": options.overlap}
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=1e-3, bf16=options.bf16, params_dtype=config.params_dtype, **settings), models
    )
    for model in models:
        plant(options.fault, model)
    model_parallel_cuda_manual_seed(seed + 10 * dp_rank)  # Each data-parallel rank has its own dropout masks.

    for batch in torch.randint(VOCABULARY, (4, options.batch, LENGTH + 1), generator=torch.Generator().manual_seed(1)):
        for model in models:
            model.zero_grad_buffer()
        optimizer.zero_grad()
        microbatches = batch.chunk(dp)[dp_rank].split(MICROBATCH)
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(microbatches) for _ in models],
            model=models,
            num_microbatches=len(microbatches),
            seq_length=LENGTH,
            micro_batch_size=MICROBATCH,
        )
        print(optimizer.step())

    if options.save:
        [gpt] = (model.module for model in models)
        os.makedirs("megatron", exist_ok=True)
        dist_checkpointing.save(gpt.sharded_state_dict(), "megatron")
        gpt.load_state_dict(dist_checkpointing.load(gpt.sharded_state_dict(), "megatron"))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":  # Saving spawns a process, which imports this file.
    main()
