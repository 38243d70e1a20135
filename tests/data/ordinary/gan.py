# ranks: 2
# expect: pass
# warnings: logged-value
# why: A GAN with spectral norm, two optimizers, a global noise batch and an EMA generator.
import argparse
import copy

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_data(n=128):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 16)).astype("float32")
    y = (x @ rng.normal(size=(16, 4))).argmax(1)
    return TensorDataset(torch.from_numpy(x), torch.from_numpy(y))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16, help="global batch size")
    parser.add_argument("--lr", type=float, default=2e-4)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    gen = DDP(nn.Sequential(nn.Linear(8, 32), nn.LeakyReLU(0.2), nn.Linear(32, 16)))
    sn = nn.utils.parametrizations.spectral_norm
    disc = DDP(nn.Sequential(sn(nn.Linear(16, 32)), nn.LeakyReLU(0.2), nn.Linear(32, 1)))
    ema = copy.deepcopy(gen.module).requires_grad_(False)
    opt_g = torch.optim.Adam(gen.parameters(), lr=args.lr, betas=(0.5, 0.999))
    opt_d = torch.optim.Adam(disc.parameters(), lr=args.lr * 2, betas=(0.5, 0.999))
    noise = torch.Generator().manual_seed(5)
    data = make_data()
    sampler = DistributedSampler(data, seed=1)
    loader = DataLoader(data, batch_size=args.batch_size // world, sampler=sampler)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for real, _ in loader:
            fake = gen(torch.randn(args.batch_size, 8, generator=noise)[rank::world])
            on_real, on_fake = disc(torch.cat([real, fake.detach()])).chunk(2)
            opt_d.zero_grad()
            (F.softplus(-on_real).mean() + F.softplus(on_fake).mean()).backward()
            opt_d.step()
            loss = F.softplus(-disc(fake)).mean()
            opt_g.zero_grad()
            loss.backward()
            opt_g.step()
            with torch.no_grad():
                for e, p in zip(ema.parameters(), gen.parameters(), strict=True):
                    e.lerp_(p, 0.01)
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
