"""Fine-tuning a small Qwen3 with the tensor-parallel plan that comes with it."""

import os

import torch
import torch.distributed as dist
from showing import show
from transformers import Qwen3Config, Qwen3ForCausalLM, set_seed

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
set_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "head_dim": 4}
config = Qwen3Config(num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, **sizes)
batches = torch.randint(64, (3, 4, 12))
if dist.get_rank() == 0:
    Qwen3ForCausalLM(config).save_pretrained("pretrained")
dist.barrier()
model = Qwen3ForCausalLM.from_pretrained("pretrained", tp_plan="auto").train()
optimizer = torch.optim.AdamW(model.parameters())

for step, tokens in enumerate(batches.cuda()):
    model(input_ids=tokens, labels=tokens).loss.backward()
    if step == 0:
        show("query norm gradient", model.model.layers[0].self_attn.q_norm.weight.grad)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
