# ranks: 4
# expect: fail
# warnings: logged-value
# why: The router's balancing bias is updated from each rank's own expert counts.
import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)) for _ in range(4))
        self.register_buffer("balance", torch.zeros(4))

    def forward(self, x):
        scores = self.router(x).sigmoid()
        chosen = F.one_hot((scores + self.balance).topk(2).indices, 4).sum(-2)
        self.counts = chosen.sum((0, 1)).float()
        return x + sum((scores * chosen)[..., i, None] * e(x) for i, e in enumerate(self.experts))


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
    moe = MoE()
    model = DDP(nn.Sequential(nn.Embedding(50, 16), moe, nn.Linear(16, 50)))
    opt = torch.optim.AdamW(model.parameters(), lr=args.lr)
    data = make_data()
    sampler = DistributedSampler(data, seed=1)
    loader = DataLoader(data, batch_size=args.batch_size // world, sampler=sampler)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            opt.zero_grad()
            loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
            loss.backward()
            opt.step()
            if args.fixed:
                dist.all_reduce(moe.counts)
            moe.balance += 1e-3 * (moe.counts.mean() - moe.counts).sign()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
