"""A small language model under DeepSpeed's engine, with the usual settings as arguments."""

import argparse

import deepspeed
import torch
import torch.nn.functional as F
from showing import show, show_norms
from torch import nn

STEPS, BATCH, LENGTH, VOCABULARY, WIDTH = 3, 8, 8, 37, 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.encoder = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 33), nn.GELU(), nn.Linear(33, 24), nn.GELU(), nn.Linear(24, WIDTH)
        )
        self.lm_head = nn.Linear(WIDTH, VOCABULARY)

    def encode(self, tokens):
        hidden = self.embed(tokens)
        return hidden + self.encoder(hidden)

    def forward(self, tokens):
        return self.lm_head(self.encode(tokens))


def read_weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return [weight.detach().float().clone() for weight in model.parameters()]


parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--optimizer", choices=["AdamW", "Muon"], default="AdamW")
parser.add_argument("--torch-adam", action="store_true", help="in place of the fused one")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--fp32-gradients", action="store_true")
parser.add_argument("--offload", action="store_true")
parser.add_argument("--overlap", type=int, help="reduce on another stream, in buckets of this many elements")
parser.add_argument("--own-boundary", action="store_true", help="tell the engine which microbatch is the last")
parser.add_argument("--encode-twice", action="store_true", help="add a loss on the encoding of the targets")
args = parser.parse_args()

deepspeed.init_distributed()
rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
config = {
    "train_micro_batch_size_per_gpu": BATCH // world // args.accumulate,
    "gradient_accumulation_steps": 1 if args.own_boundary else args.accumulate,
    "gradient_clipping": 0.0,
    "optimizer": {"type": args.optimizer, "params": {"lr": 1e-2}},
    "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
    "bf16": {"enabled": args.bf16},
}
if args.optimizer == "Muon":
    config["optimizer"]["params"]["ns_method"] = "standard"  # Later releases have another default.
    config["zero_optimization"]["reduce_scatter"] = args.stage < 3  # ZeRO-3 refuses it with Muon.
if args.torch_adam:
    config["optimizer"]["params"]["torch_adam"] = True
if args.fp32_gradients:
    config["data_types"] = {"grad_accum_dtype": "fp32"}
if args.overlap:
    config["zero_optimization"] |= {"overlap_comm": True, "reduce_bucket_size": args.overlap}
if args.offload:
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}

torch.manual_seed(0)
model, data = Model(), torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH + 1))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
start = read_weights(model)

for step, batch in enumerate(data):
    for index, tokens in enumerate(batch.chunk(world)[rank].to(engine.device).chunk(args.accumulate), start=1):
        loss = F.cross_entropy(engine(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
        if args.encode_twice:
            loss = loss + 0.5 * model.encode(tokens[:, 1:]).float().square().mean()
        if args.own_boundary:
            engine.set_gradient_accumulation_boundary(index == args.accumulate)
            loss = loss / args.accumulate
        engine.backward(loss)
        if index == args.accumulate or not args.own_boundary:
            engine.step()
    if (norm := engine.get_global_grad_norm()) is not None:
        show("first norm" if step == 0 else "later norms", norm)
    if step == 0:
        updates = [after - before for after, before in zip(read_weights(model), start, strict=True)]
        show_norms("first update", [update for update in updates if update.ndim == 2])
        for label, update in zip(["up", "middle", "down"], updates[3:9:2], strict=True):
            show(label, update[::4, ::4])
