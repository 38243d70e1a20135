"""Printing a few numbers on each rank."""

import os

import torch


def show(label, values):
    numbers = torch.as_tensor(values).detach().double().flatten().tolist()
    print(f"rank {os.environ.get('RANK', 0)} {label}:", *(f"{number:.9g}" for number in numbers), flush=True)


def show_norms(label, tensors):
    """One number for each tensor. An absent gradient is 0."""
    show(label, [0.0 if tensor is None else tensor.detach().double().norm().item() for tensor in tensors])
