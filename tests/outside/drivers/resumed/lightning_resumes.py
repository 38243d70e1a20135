"""Lightning with DDP and a schedule, which saves at the end of each epoch."""

import argparse
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--resume", action="store_true")
parser.add_argument("--dropout", type=float, default=0)
parser.add_argument(
    "--fault", action="store_true", help="the schedule is the module's own, and Lightning never sees it"
)
options = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(options.dropout), nn.Linear(16, 4))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        if options.fault:
            self.schedule.step()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        self.schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        return [optimizer], [] if options.fault else [{"scheduler": self.schedule, "interval": "step"}]


world = int(os.environ["WORLD_SIZE"])
lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="gpu",
    devices=world,
    strategy="ddp",
    max_epochs=2,
    callbacks=[ModelCheckpoint("lightning", save_last=True)],
    logger=False,
    enable_progress_bar=False,
)
loader = DataLoader(TensorDataset(torch.randn(24, 8), torch.randint(4, (24,))), 8 // world, shuffle=True)
trainer.fit(Classifier(), loader, ckpt_path="lightning/last.ckpt" if options.resume else None)
