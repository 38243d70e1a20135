"""A Megatron-Core GPT of one layer with experts, and a loss that is divided by the step's count of tokens."""

import argparse
import os

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from showing import show, show_norms

STEPS, BATCH, LENGTH, VOCABULARY = 3, 4, 8, 64


def forward_step(batches, model):
    tokens = next(batches).cuda()
    positions = torch.arange(LENGTH, device="cuda").expand(len(tokens), -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    losses = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.sum(), torch.tensor(losses.numel(), dtype=torch.int, device="cuda"), {})


parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--expert-tp", type=int)
parser.add_argument("--micro-batch", type=int, default=2)
parser.add_argument("--balance", choices=["none", "aux_loss", "seq_aux_loss"], default="none")
args = parser.parse_args()

vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16.1 leaves it undefined without Transformer Engine.
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel(args.tp, expert_tensor_parallel_size=args.expert_tp)
torch.manual_seed(0)
model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=1,
    hidden_size=16,
    num_attention_heads=4,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    add_bias_linear=False,
    tensor_model_parallel_size=args.tp,
    expert_tensor_parallel_size=args.expert_tp,
    sequence_parallel=args.tp > 1,
    num_moe_experts=4,
    moe_token_dispatcher_type="alltoall",
    moe_router_load_balancing_type=args.balance,
    moe_aux_loss_coeff=0.0 if args.balance == "none" else 1e-2,
    calculate_per_token_loss=True,
    finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(config, get_gpt_layer_local_spec(config.num_moe_experts), VOCABULARY, LENGTH).cuda()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, clip_grad=0.0), [model])

dp, dp_rank = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
data = torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(1))
for step, batch in enumerate(data):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    microbatches = batch.chunk(dp)[dp_rank].split(args.micro_batch)
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(microbatches),
        model=model,
        num_microbatches=len(microbatches),
        seq_length=LENGTH,
        micro_batch_size=args.micro_batch,
    )
    if step == 0:
        moe = gpt.decoder.layers[0].mlp
        show("router", moe.router.weight.main_grad[:, :4])
        show_norms("experts", [weight.main_grad for weight in moe.experts.parameters()])
    optimizer.step()
