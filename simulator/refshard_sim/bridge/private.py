"""Looking up torch's private names, which move between releases."""

import importlib
from typing import Any

import torch

from refshard.errors import UnavailableError
from refshard.releases import nearest_release

RELEASE = nearest_release(torch.__version__)
"""Says which features to look for, so that one which is missing where it should be is reported, not passed over."""


def private(*spellings: str) -> Any:
    """The first of `module:attribute` spellings that this torch has. Modules are relative to `torch.distributed`."""
    for spelling in spellings:
        module_name, _, path = spelling.partition(":")
        try:
            found: Any = importlib.import_module(f"torch.distributed.{module_name}")
            for name in filter(None, path.split(".")):
                found = getattr(found, name)
        except (ImportError, AttributeError):
            continue
        return found
    raise UnavailableError(f"torch {torch.__version__} has no torch.distributed.{spellings[0].replace(':', '.')}")
