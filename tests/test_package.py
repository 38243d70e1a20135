"""The package's promises."""

import doctest
import importlib
import pkgutil
import subprocess
import sys

import pytest

import refshard

MODULES = [module.name for module in pkgutil.walk_packages(refshard.__path__, "refshard.")]


def test_no_module_of_the_model_loads_torch_or_the_simulator():
    program = "import importlib, sys; [*map(importlib.import_module, sys.argv[1:])]; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program, *MODULES], capture_output=True, text=True, check=True
    ).stdout
    assert {name.partition(".")[0] for name in loaded.split()} & {"torch", "refshard_sim", "refshard"} == {"refshard"}


@pytest.mark.parametrize("name", ["refshard", *MODULES])
def test_exports_exist_and_docstring_examples_run(name):
    module = importlib.import_module(name)
    assert all(hasattr(module, export) for export in getattr(module, "__all__", ()))
    assert doctest.testmod(module).failed == 0


def test_help_lists_every_command(cli):
    commands = {line.split()[0] for line in cli("--help").stdout.partition("Commands:")[2].strip().splitlines()}
    assert commands >= {"layout", "redistribute", "reads", "op", "conform", "defects", "run", "ckpt", "calibrate"}
