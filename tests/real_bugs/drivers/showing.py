"""Printing a few numbers on each rank."""

import os
import sys

import torch


def show(label, values):
    numbers = torch.as_tensor(values).detach().double().flatten().tolist()
    words = f"rank {os.environ.get('RANK', 0)} {label}:", *(f"{number:.9g}" for number in numbers)
    print(*words, file=sys.__stdout__, flush=True)  # A library may have silenced all ranks but one.


def show_norms(label, tensors):
    """One number for each tensor. An absent gradient is 0."""
    show(label, [0.0 if tensor is None else tensor.detach().double().norm().item() for tensor in tensors])
