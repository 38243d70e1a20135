"""Lightning on GPUs: DDP, or with `--tp`, FSDP2 over tensor parallelism."""

import argparse
import os

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))

    def configure_model(self):
        if mesh := self.device_mesh:
            parallelize_module(self.layers, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            fully_shard(self.layers, mesh=mesh["data_parallel"])

    def training_step(self, batch, index):
        assert self.device.type == "cuda"
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int)
tp, world = parser.parse_args().tp, int(os.environ["WORLD_SIZE"])
dp = world // (tp or 1)
lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="gpu",
    devices=world,
    strategy=ModelParallelStrategy(data_parallel_size=dp, tensor_parallel_size=tp) if tp else "ddp",
    precision="bf16-mixed",
    max_epochs=1,
    logger=False,
    enable_progress_bar=False,
)
dataset = TensorDataset(torch.randn(32, 8), torch.randint(4, (32,)))
trainer.fit(Classifier(), DataLoader(dataset, 4, pin_memory=True))
