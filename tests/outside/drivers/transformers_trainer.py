"""A `transformers` Trainer with the usual settings for GPUs."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (32, 12))]
arguments = TrainingArguments(
    "trainer",
    per_device_train_batch_size=4,
    max_steps=4,
    bf16=True,
    tf32=True,
    optim="adamw_torch_fused",
    ddp_backend="nccl",
    gradient_checkpointing=True,
    logging_steps=1,
    save_steps=4,
    report_to="none",
)
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples, eval_dataset=samples[:8])
assert arguments.device.type == "cuda"
trainer.train()
trainer.evaluate()
