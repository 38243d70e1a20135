"""A GPT under Megatron-LM's own arguments, schedule and checkpoints. Its embedding has a learning rate of its own."""

import sys

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import get_megatron_optimizer
from megatron.training import argument_utils, checkpointing, global_vars, training
from megatron.training.arguments import parse_and_validate_args
from megatron.training.initialize import initialize_megatron
from showing import show

SETTINGS = """
    --num-layers 1 --hidden-size 16 --num-attention-heads 4 --seq-length 8 --max-position-embeddings 8
    --hidden-dropout 0 --attention-dropout 0 --micro-batch-size 2 --train-iters 4 --tokenizer-type NullTokenizer
    --vocab-size 64 --transformer-impl local --no-masked-softmax-fusion --no-gradient-accumulation-fusion
    --no-persist-layer-norm --no-rope-fusion --lr 1e-3 --decoupled-lr 5e-3 --lr-decay-style constant
    --override-opt-param-scheduler --save checkpoints --save-interval 2 --ckpt-format torch
"""
sys.argv += SETTINGS.split()
args = parse_and_validate_args()
global_vars.set_run_config(argument_utils.pretrain_cfg_container_from_args(args))
global_vars.initialize_runtime_services(args, training=True)
initialize_megatron(training=True, skip_dependency_compilation=True)

config = argument_utils.core_transformer_config_from_args(args)
gpt = GPTModel(config, get_gpt_layer_local_spec(), args.vocab_size, args.seq_length).cuda()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
settings, overrides = training.get_megatron_optimizer_config(args)
optimizer = get_megatron_optimizer(settings, [model], overrides)
schedule = training.get_optimizer_param_scheduler(optimizer)
start = checkpointing.load_checkpoint([model], optimizer, schedule, restore_training_state=True)[0] if args.load else 0

shape = args.train_iters, args.world_size, args.micro_batch_size, args.seq_length + 1
data = torch.randint(args.vocab_size, shape, generator=torch.Generator().manual_seed(1)).cuda()
positions = torch.arange(args.seq_length, device="cuda").expand(args.micro_batch_size, -1)
future = torch.ones(1, 1, args.seq_length, args.seq_length, dtype=torch.bool, device="cuda").triu(1)
for step in range(start, args.train_iters):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    tokens = data[step, args.rank]
    model(tokens[:, :-1], positions, future, labels=tokens[:, 1:]).mean().backward()
    model.finish_grad_sync()
    show("rates", [group["lr"] for group in optimizer.param_groups])
    optimizer.step()
    schedule.step(args.global_batch_size)
    args.consumed_train_samples += args.global_batch_size
    if step + 1 == args.save_interval:
        checkpointing.save_checkpoint(step + 1, [model], optimizer, schedule, 0)
