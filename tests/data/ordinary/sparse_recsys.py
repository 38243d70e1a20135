# ranks: 2
# expect: pass
# warnings: logged-value
# why: Sparse embeddings with SparseAdam beside a dense head with Adagrad, under DDP.
import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(40, 8, sparse=True)
        self.item = nn.Embedding(60, 8, sparse=True)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, user, item):
        return self.head(torch.cat([self.user(user), self.item(item)], 1)).squeeze(1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16, help="global batch size")
    parser.add_argument("--lr", type=float, default=0.01)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    data = TensorDataset(torch.randint(40, (128,)), torch.randint(60, (128,)), torch.rand(128).round())
    net = Recommender()
    model = DDP(net)
    opts = [
        torch.optim.SparseAdam([net.user.weight, net.item.weight], lr=args.lr),
        torch.optim.Adagrad(net.head.parameters(), lr=args.lr),
    ]
    sampler = DistributedSampler(data, seed=1)
    loader = DataLoader(data, batch_size=args.batch_size // world, sampler=sampler)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for user, item, clicked in loader:
            model.zero_grad()
            loss = F.binary_cross_entropy_with_logits(model(user, item), clicked)
            loss.backward()
            for opt in opts:
                opt.step()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
