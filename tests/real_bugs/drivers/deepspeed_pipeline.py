"""DeepSpeed's pipeline engine, with a stage on each rank and four microbatches."""

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from showing import show_norms
from torch import nn

STEPS, MICROBATCHES, WIDTH = 3, 4, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh())


deepspeed.init_distributed()
torch.manual_seed(0)
model = PipelineModule([Block() for _ in range(4)], torch.distributed.get_world_size(), loss_fn=nn.MSELoss())
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": MICROBATCHES,
    "gradient_clipping": 0.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2}},
}
engine, optimizer, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
data = torch.randn(STEPS * MICROBATCHES, 2, 2, WIDTH, generator=torch.Generator().manual_seed(0))
batches = ((inputs, targets) for inputs, targets in data)
for step in range(STEPS):
    engine.train_batch(batches)
    if step == 0:
        show_norms("first moments", [optimizer.state[weight]["exp_avg"] for weight in model.parameters()])
