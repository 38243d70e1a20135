"""A classifier under Lightning's `Trainer`, with DDP."""

import argparse
import os

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy
from showing import show, show_norms
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self, is_manual):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
        self.automatic_optimization = not is_manual

    def training_step(self, batch, batch_idx):
        show("samples", batch[0][:, 0])
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        if self.automatic_optimization:
            return loss
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        return None

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

    def on_before_optimizer_step(self, optimizer):
        if label := {0: "gradients", 2: "third gradients"}.get(self.global_step):
            show_norms(label, [weight.grad for weight in self.parameters()])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--validate-every", type=int, help="batches")
parser.add_argument("--shuffle", action="store_true")
parser.add_argument("--manual", action="store_true")
parser.add_argument("--static-graph", action="store_true")
args = parser.parse_args()

if args.seed is not None:
    pl.seed_everything(args.seed)
generator = torch.Generator().manual_seed(0)
train, held_out = (
    TensorDataset(torch.randn(rows, 8, generator=generator), torch.randint(4, (rows,), generator=generator))
    for rows in (32, 8)
)
trainer = pl.Trainer(
    accelerator="gpu",
    devices=int(os.environ["WORLD_SIZE"]),
    strategy=DDPStrategy(static_graph=args.static_graph),
    max_epochs=1,
    accumulate_grad_batches=args.accumulate,
    val_check_interval=args.validate_every,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Classifier(args.manual), DataLoader(train, args.batch_size, shuffle=args.shuffle), DataLoader(held_out, 4))
