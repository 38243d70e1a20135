"""LoRA under FSDP2, saved as a `Trainer` saves it."""

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import save_fsdp_model, set_seed
from peft import LoraConfig, get_peft_model
from showing import show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="FULL_STATE_DICT")
accelerator = Accelerator(fsdp_plugin=plugin)
set_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
model = get_peft_model(model, LoraConfig(r=4, target_modules=["0", "2"]))
loader = DataLoader(TensorDataset(torch.randn(24, 8), torch.randint(4, (24,))), 4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

for inputs, labels in loader:
    accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
    optimizer.step()
    optimizer.zero_grad()
save_fsdp_model(plugin, accelerator, model, "adapter", adapter_only=True)
if accelerator.is_main_process:
    saved = torch.load("adapter/pytorch_model_fsdp.bin", weights_only=False).values()
    show("saved elements", [sum((part.to_local() if hasattr(part, "to_local") else part).numel() for part in saved)])
