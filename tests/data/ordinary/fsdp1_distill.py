# ranks: 2
# expect: pass
# warnings: logged-value same-random-numbers
# why: An FSDP1 transformer student learns from a frozen teacher.
import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def encoder(depth):
    layers = [nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(50, 16), *layers, nn.Linear(16, 50))


def make_data(n=64):
    tokens = torch.randint(1, 50, (n, 13), generator=torch.Generator().manual_seed(0))
    return TensorDataset(tokens[:, :-1], tokens[:, 1:])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8, help="global batch size")
    parser.add_argument("--lr", type=float, default=1e-3)
    args = parser.parse_args()

    dist.init_process_group("nccl")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    teacher = encoder(3).to(device).eval().requires_grad_(False)
    student = FSDP(encoder(2), auto_wrap_policy=ModuleWrapPolicy({nn.TransformerEncoderLayer}), device_id=device)
    opt = torch.optim.AdamW(student.parameters(), lr=args.lr)
    sched = torch.optim.lr_scheduler.LinearLR(opt, 0.1, total_iters=5)
    data = make_data()
    sampler = DistributedSampler(data, seed=1)
    loader = DataLoader(data, batch_size=args.batch_size // world, sampler=sampler)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            with torch.no_grad():
                soft = (teacher(x) / 2).softmax(-1).flatten(0, 1)
            logits = student(x).flatten(0, 1)
            loss = F.cross_entropy(logits, y.flatten()) + 4 * F.kl_div(
                (logits / 2).log_softmax(-1), soft, reduction="batchmean"
            )
            loss.backward()
            student.clip_grad_norm_(1.0)
            opt.step()
            sched.step()
            opt.zero_grad()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
