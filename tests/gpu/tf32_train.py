"""`examples/train.py` with TF32 allowed, as a `Trainer` allows it."""

import runpy
from pathlib import Path

import torch

torch.backends.fp32_precision = "tf32"
runpy.run_path(str(Path(__file__).parents[2] / "examples/train.py"), run_name="__main__")
