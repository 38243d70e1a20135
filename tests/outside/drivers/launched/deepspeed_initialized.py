"""A script for the `deepspeed` launcher, which takes its GPU from the argument that the launcher adds."""

import argparse

import deepspeed
import torch
from torch import nn
from torch.utils.data import TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
args = parser.parse_args()
torch.cuda.set_device(args.local_rank)
deepspeed.init_distributed()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
engine, _, loader, _ = deepspeed.initialize(
    args,
    model,
    torch.optim.AdamW(model.parameters()),
    training_data=TensorDataset(torch.randn(24, 8), torch.randint(4, (24,))),
    config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}},
)
for inputs, labels in loader:
    engine.backward(nn.functional.cross_entropy(engine(inputs.to(engine.device)), labels.to(engine.device)))
    engine.step()
