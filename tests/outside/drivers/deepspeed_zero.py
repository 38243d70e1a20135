"""DeepSpeed's ZeRO, called directly. It is right in every mode but `--fault`."""

import argparse

import deepspeed
import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--optimizer", default="client", choices=["client", "fused", "torch"])
parser.add_argument("--dtype", default="fp32", choices=["fp32", "bf16", "fp16"])
parser.add_argument("--accumulation", type=int, default=1)
parser.add_argument("--offload", action="store_true")
parser.add_argument("--round-robin", action="store_true")
parser.add_argument("--fault", action="store_true", help="each further rank counts 5%% more")
parser.add_argument("--local_rank", type=int, default=-1)
options = parser.parse_args()
deepspeed.init_distributed()
rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(37, 16), nn.LayerNorm(16), nn.Linear(16, 37)
        self.block = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 33), nn.GELU(), nn.Linear(33, 16))

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(self.norm(x + self.block(x)))


model, data = Net(), torch.randint(37, (5, options.accumulation, 8, 9))
zero = {"stage": options.stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
zero["round_robin_gradients"] = options.round_robin
if options.stage == 3:
    zero |= {"stage3_param_persistence_threshold": 20, "sub_group_size": 500}
if options.offload:
    zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
if options.offload and options.stage == 3:
    zero["offload_param"] = {"device": "cpu"}
config = {
    "train_batch_size": 8 * options.accumulation,
    "gradient_accumulation_steps": options.accumulation,
    "gradient_clipping": 0.2,
    "zero_optimization": zero,
    "zero_force_ds_cpu_optimizer": False,
}
if options.dtype != "fp32":
    config[options.dtype] = {"enabled": True}
if options.dtype == "fp16":
    config["fp16"] |= {"initial_scale_power": 21, "hysteresis": 1}  # The first steps overflow.
groups = [
    {"params": [weight for weight in model.parameters() if weight.ndim > 1]},
    {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0},
]
client = torch.optim.AdamW(groups, lr=1e-2) if options.optimizer == "client" else None
if client is None:
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": options.optimizer == "torch"}}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), optimizer=client, config=config)
for step in data:
    for batch in step:
        batch = batch.chunk(world)[rank].to(engine.device)
        loss = F.cross_entropy(engine(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())
        engine.backward(loss * (1 + 0.05 * rank * options.fault))
        engine.step()
engine.save_checkpoint("deepspeed")
