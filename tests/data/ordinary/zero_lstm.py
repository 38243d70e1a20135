# ranks: 4
# expect: pass
# warnings: logged-value same-random-numbers
# why: An LSTM language model with ZeroRedundancyOptimizer and accumulation under no_sync.
import argparse
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 24)
        self.lstm = nn.LSTM(24, 24, 2, batch_first=True, dropout=0.2)
        self.head = nn.Linear(24, 50)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.lstm(self.embed(x))[0])


def make_data(n=96):
    tokens = torch.randint(1, 50, (n, 13), generator=torch.Generator().manual_seed(0))
    return TensorDataset(tokens[:, :-1], tokens[:, 1:])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8, help="global batch size")
    parser.add_argument("--lr", type=float, default=3e-3)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = DDP(LM())
    opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=args.lr)
    sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
    data = make_data()
    sampler = DistributedSampler(data, seed=1)
    loader = DataLoader(data, batch_size=args.batch_size // world, sampler=sampler)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for i, (x, y) in enumerate(loader):
            with model.no_sync() if i % 2 == 0 else nullcontext():
                loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten()) / 2
                loss.backward()
            if i % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.25)
                opt.step()
                opt.zero_grad()
        sched.step()
        opt.consolidate_state_dict()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
