"""DeepSpeed's mixture of experts in float32, with the experts shared out among the ranks, and clipping."""

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.moe.layer import MoE
from showing import show_norms
from torch import nn

STEPS, BATCH, LENGTH, VOCABULARY, WIDTH = 3, 8, 8, 37, 16


class Model(nn.Module):
    def __init__(self, ranks):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        expert = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))
        self.moe = MoE(WIDTH, expert, num_experts=4, ep_size=ranks, drop_tokens=False, use_rts=False)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.head(hidden + self.moe(hidden)[0])


deepspeed.init_distributed()
rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
torch.manual_seed(0)
data = torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH + 1))
model = Model(world)
config = {"train_batch_size": BATCH, "gradient_clipping": 0.1, "optimizer": {"type": "AdamW", "params": {"lr": 1e-2}}}
engine, optimizer, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
for step, batch in enumerate(data):
    tokens = batch.chunk(world)[rank].to(engine.device)
    engine.backward(F.cross_entropy(engine(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()))
    engine.step()
    if step == 0:
        show_norms("first moments", [optimizer.state[weight]["exp_avg"] for weight in model.parameters()])
