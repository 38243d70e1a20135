"""A loop over `accelerate` that leaves every choice to its launch line. The argument is the path that it must take."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

accelerator = Accelerator()
assert accelerator.device.type == "cuda" and accelerator.distributed_type == sys.argv[1]
set_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model, loader = LlamaForCausalLM(config), DataLoader(torch.randint(64, (24, 12)), 4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for tokens in loader:
    accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
    optimizer.step()
    optimizer.zero_grad()
accelerator.end_training()
