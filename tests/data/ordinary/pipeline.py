# ranks: 2
# expect: pass
# why: A 1F1B pipeline of an MLP with a global gradient norm for clipping.
import argparse

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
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
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3)] + [nn.Linear(16, 4)]
    per_stage = len(layers) // world
    model = nn.Sequential(*layers[rank * per_stage : (rank + 1) * per_stage])
    stage = PipelineStage(model, rank, world, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=F.cross_entropy)
    opt = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    loader = DataLoader(make_data(), args.batch_size)
    for epoch in range(args.epochs):
        for x, y in loader:
            opt.zero_grad()
            losses = []
            inputs = (x,) if stage.is_first else ()
            if stage.is_last:
                schedule.step(*inputs, target=y, losses=losses)
            else:
                schedule.step(*inputs)
            square = sum(p.grad.square().sum() for p in model.parameters())
            dist.all_reduce(square)
            nn.utils.clip_grads_with_norm_(model.parameters(), 0.3, square.sqrt())
            opt.step()
        if stage.is_last:
            print(f"epoch {epoch}: loss {torch.stack(losses).mean().item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
