"""DeepSpeed's ZeRO-2 with a schedule. On other ranks it resumes through a universal checkpoint, as it must."""

import argparse
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--resume", action="store_true")
parser.add_argument("--fault", action="store_true", help="it goes on one step too late")
options = parser.parse_args()

deepspeed.init_distributed()
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
inputs, labels = torch.randn(7, 8, 8), torch.randint(4, (7, 8))

is_resharded = options.resume and len(list(Path("deepspeed/saved").glob("*optim_states.pt"))) != world
if is_resharded and rank == 0:
    folders = {"input_folder": "deepspeed/saved", "output_folder": "deepspeed/universal"}
    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    ds_to_universal.main(
        argparse.Namespace(**folders, **workers, keep_temp_folder=False, strict=True, inject_missing_state=True)
    )
dist.barrier()
config = {
    "train_batch_size": 8,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-3, "warmup_max_lr": 1e-2, "warmup_num_steps": 9}},
    "checkpoint": {"load_universal": is_resharded},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
if options.resume:
    engine.load_checkpoint("deepspeed", "universal" if is_resharded else "saved")
for step in range(engine.global_steps + (options.resume and options.fault), len(inputs)):
    x, y = (data[step].chunk(world)[rank].to(engine.device) for data in (inputs, labels))
    engine.backward(nn.functional.cross_entropy(engine(x), y))
    engine.step()
    if engine.global_steps == 3:
        engine.save_checkpoint("deepspeed", "saved")
