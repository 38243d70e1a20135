"""A `transformers` Trainer with dropout and a schedule, which saves in the middle of its second epoch."""

import argparse
import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--resume", action="store_true")
parser.add_argument("--fault", action="store_true", help="the checkpoint has the model alone")
options = parser.parse_args()

arguments = TrainingArguments(
    "trainer",
    per_device_train_batch_size=8 // int(os.environ["WORLD_SIZE"]),
    num_train_epochs=3,
    learning_rate=1e-2,
    save_steps=5,
    save_only_model=options.fault,
    report_to="none",
)
set_seed(0)
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (24, 12))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=12, n_embd=16, n_layer=1, n_head=2))
Trainer(model, arguments, train_dataset=samples).train(resume_from_checkpoint=options.resume)
