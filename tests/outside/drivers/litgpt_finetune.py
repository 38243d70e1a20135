"""`litgpt finetune_full`, once a tiny pretrained model and some instructions have been written for it."""

import json
import os
import random
import string
import sys
from pathlib import Path

import torch
from litgpt import GPT, Config
from litgpt.__main__ import main
from litgpt.utils import save_config
from tokenizers import Tokenizer, models

folder = Path("litgpt", os.environ["RANK"])
folder.mkdir(parents=True, exist_ok=True)
tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(["<eos>", *string.printable])}, []))
tokenizer.save(str(folder / "tokenizer.json"))
(folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "tokenizer_class": "Tiny"}))
torch.manual_seed(0)
config = Config(name="tiny", block_size=256, padded_vocab_size=128, n_layer=2, n_head=2, n_embd=16)
save_config(config, folder)
torch.save(GPT(config).state_dict(), folder / "lit_model.pth")
numbers = random.Random(0)
rows = [{key: str(numbers.getrandbits(8 + at % 30)) for key in ("instruction", "output")} for at in range(40)]
(folder / "data.json").write_text(json.dumps(rows))

SETTINGS = f"""
    finetune_full {folder} --out_dir litgpt/out --devices auto --train.global_batch_size 4 --train.max_steps 4
    --train.lr_warmup_steps 2 --train.save_interval 2 --eval.max_iters 2
    --data JSON --data.json_path {folder}/data.json --data.val_split_fraction 0.2 --data.num_workers 0
"""
sys.argv[1:1] = SETTINGS.split()
main()
