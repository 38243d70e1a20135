"""A small Llama under a `Trainer`, on padded texts of unequal lengths."""

import argparse

import torch
from showing import show
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()

set_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
samples = []
for tokens, length in zip(torch.randint(1, 64, (24, 12)), torch.randint(3, 13, (24,))):
    is_text = torch.arange(12) < length
    samples.append(
        {"input_ids": tokens * is_text, "attention_mask": is_text.long(), "labels": tokens.where(is_text, -100)}
    )
arguments = TrainingArguments(
    "trainer",
    per_device_train_batch_size=args.batch_size,
    gradient_accumulation_steps=args.accumulate,
    max_steps=3,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples)
trainer.train()
show("first moments", trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg"][:, 0])
