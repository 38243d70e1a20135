# ranks: 2
# expect: fail
# why: A hand-written pipeline sends each microbatch's gradient back to the wrong microbatch.
import argparse

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_data(n=128):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 16)).astype("float32")
    y = (x @ rng.normal(size=(16, 4))).argmax(1)
    return TensorDataset(torch.from_numpy(x), torch.from_numpy(y))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16, help="global batch size")
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--fixed", action="store_true")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    parts = {
        "front": nn.Sequential(nn.Linear(16, 24), nn.Tanh()),
        "back": nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 4)),
    }
    if world > 1:
        del parts["back" if rank == 0 else "front"]
    model = nn.ModuleDict(parts)
    opt = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    for _ in range(args.epochs):
        for x, y in DataLoader(make_data(), args.batch_size):
            opt.zero_grad()
            if world == 1:
                for xs, ys in zip(x.chunk(2), y.chunk(2), strict=True):
                    (F.cross_entropy(model["back"](model["front"](xs)), ys) / 2).backward()
            elif rank == 0:
                outputs = [model["front"](xs) for xs in x.chunk(2)]
                for h in outputs:
                    dist.send(h.detach(), 1)
                for h in reversed(outputs) if args.fixed else outputs:
                    grad = torch.empty_like(h)
                    dist.recv(grad, 1)
                    h.backward(grad)
            else:
                pending = []
                for ys in y.chunk(2):
                    h = torch.empty(len(ys), 24)
                    dist.recv(h, 0)
                    pending.append((h, F.cross_entropy(model["back"](h.requires_grad_()), ys) / 2))
                for h, loss in reversed(pending):
                    loss.backward()
                    dist.send(h.grad, 0)
            opt.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
