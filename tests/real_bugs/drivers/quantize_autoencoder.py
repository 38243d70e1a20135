"""A VQ-VAE with DDP. Its codebook is a moving average, or has an optimizer of its own."""

import argparse
import functools
import os

import torch
import torch.distributed as dist
from showing import show
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from vector_quantize_pytorch import VectorQuantize


class Autoencoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 4), nn.Linear(4, 8)
        self.quantizer = VectorQuantize(dim=4, codebook_size=6, sync_codebook=dist.get_world_size() > 1, **options)

    def forward(self, inputs):
        codes, _, commitment = self.quantizer(self.encoder(inputs))
        return nn.functional.mse_loss(self.decoder(codes), inputs) + commitment.sum()


parser = argparse.ArgumentParser()
parser.add_argument("--codebook-lr", type=float)
args = parser.parse_args()
options = {"threshold_ema_dead_code": 2}
if args.codebook_lr:
    in_place = functools.partial(torch.optim.SGD, lr=args.codebook_lr)
    options = {"learnable_codebook": True, "ema_update": False, "in_place_codebook_optimizer": in_place}

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Autoencoder(**options).cuda())
optimizer = torch.optim.AdamW(model.parameters())
dataset = TensorDataset(torch.randn(24, 5, 8))

for (inputs,) in DataLoader(dataset, 4, sampler=DistributedSampler(dataset)):
    model(inputs.cuda()).backward()
    optimizer.step()
    optimizer.zero_grad()
show("codebook", model.module.quantizer.codebook)
dist.destroy_process_group()
