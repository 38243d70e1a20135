"""A `transformers` Trainer with the usual settings for GPUs, under DDP or DeepSpeed."""

import argparse

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--zero", type=int, help="DeepSpeed's stage")
parser.add_argument("--offload", action="store_true")
parser.add_argument("--float32", action="store_true")
parser.add_argument("--fault", action="store_true", help="each rank divides by its own count of tokens")
options = parser.parse_args()

zero = {"stage": options.zero, "reduce_bucket_size": "auto", "stage3_gather_16bit_weights_on_model_save": True}
zero |= {"stage3_param_persistence_threshold": "auto", "allgather_bucket_size": 10_000}
automatic = ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps", "gradient_clipping")
deepspeed = {"zero_optimization": zero, "bf16": {"enabled": "auto"}} | dict.fromkeys(automatic, "auto")
if options.offload:
    zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    deepspeed["optimizer"] = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
arguments = TrainingArguments(
    "trainer",
    per_device_train_batch_size=4,
    max_steps=4,
    bf16=not options.float32,
    tf32=True,
    optim="adamw_torch_fused",
    ddp_backend="nccl",
    deepspeed=deepspeed if options.zero else None,
    average_tokens_across_devices=not options.fault,
    gradient_checkpointing=True,
    logging_steps=1,
    save_steps=4,
    report_to="none",
)
set_seed(0)
samples = [
    {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(12) < at % 7, -100)}
    for at, tokens in enumerate(torch.randint(64, (32, 12)))
]
config = LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
# Under ZeRO-3 this makes each parameter in shards.
trainer = Trainer(AutoModelForCausalLM.from_config(config), arguments, train_dataset=samples, eval_dataset=samples[:8])
assert arguments.device.type == "cuda"
trainer.train()
trainer.evaluate()
