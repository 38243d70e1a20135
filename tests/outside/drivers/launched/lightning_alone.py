"""Lightning, as for `python script.py`, where it starts its own ranks."""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--strategy", default="auto")
    lightning.seed_everything(0)
    trainer = lightning.Trainer(**vars(parser.parse_args()), max_epochs=1, logger=False, enable_progress_bar=False)
    trainer.fit(Classifier(), DataLoader(TensorDataset(torch.randn(24, 8), torch.randint(4, (24,))), 4))
