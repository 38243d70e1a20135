"""A Megatron-Core GPT in bfloat16, with local layers and tensor parallelism, trained, saved and loaded."""

import argparse
import os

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

VOCABULARY, LENGTH = 64, 8


def forward_step(batches, model):
    tokens = next(batches).cuda()
    positions = torch.arange(LENGTH, device="cuda").expand(len(tokens), -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    losses = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tp", type=int, default=1)
    tp = parser.parse_args().tp
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(tp)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)

    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        tensor_model_parallel_size=tp,
        bf16=True,
        params_dtype=torch.bfloat16,
        finalize_model_grads_func=finalize_model_grads,
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH).cuda()
    model = DistributedDataParallel(
        config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), Float16Module(config, gpt)
    )
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, bf16=True, params_dtype=torch.bfloat16), [model])

    dp, dp_rank = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
    for batch in torch.randint(VOCABULARY, (4, 4, LENGTH + 1), generator=torch.Generator().manual_seed(1)):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        [report] = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter([batch.chunk(dp)[dp_rank]]),
            model=model,
            num_microbatches=1,
            seq_length=LENGTH,
            micro_batch_size=4 // dp,
        )
        optimizer.step()
        print(report)

    os.makedirs("megatron", exist_ok=True)
    dist_checkpointing.save(gpt.sharded_state_dict(), "megatron")
    gpt.load_state_dict(dist_checkpointing.load(gpt.sharded_state_dict(), "megatron"))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":  # Saving spawns a process, which imports this file.
    main()
