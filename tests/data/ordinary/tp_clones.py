# ranks: 2
# expect: fail
# why: Hand-written tensor parallelism seeds every rank alike, so the shards are clones.
import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad


class MLP(nn.Module):
    def __init__(self, world):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64 // world, bias=False), nn.Linear(64 // world, 16, bias=False)

    def forward(self, x):
        part = self.down(F.gelu(self.up(Copy.apply(x))))
        total = part.detach().clone()
        dist.all_reduce(total)
        return x + total + (part - part.detach())


def make_data(n=64):
    tokens = torch.randint(1, 50, (n, 13), generator=torch.Generator().manual_seed(0))
    return TensorDataset(tokens[:, :-1], tokens[:, 1:])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8, help="global batch size")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--fixed", action="store_true")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50))
    model.insert(1, MLP(world))
    torch.manual_seed(1 + rank if args.fixed else 1)
    for p in model[1].parameters():
        nn.init.normal_(p, std=0.05)
    opt = torch.optim.AdamW(model.parameters(), lr=args.lr)
    for epoch in range(args.epochs):
        for x, y in DataLoader(make_data(), args.batch_size):
            opt.zero_grad()
            loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
            loss.backward()
            opt.step()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
