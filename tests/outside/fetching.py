"""Filling a folder outside the checkout with the programs, their packages and tiny inputs. What is there is kept."""

import json
import pickle
import re
import site
import subprocess
import sys
import textwrap
import venv
from importlib.metadata import version
from pathlib import Path

import numpy as np

from tests.outside.programs import PACKAGES, REPOSITORIES, WITHOUT_THEIR_PINS, Repository

# The pipelining tutorial has no settings, so its sizes are changed where they are written.
_TINY_PIPELINE = {"dim: int = 512": "dim: int = 16", "int = 10000": "int = 64", "32, 500": "8, 6"}


def prepare(folder: Path) -> Path:
    """Fetch whatever `folder` lacks. Returns the Python that has the packages."""
    (folder / "scratch").mkdir(parents=True, exist_ok=True)
    for name, repository in REPOSITORIES.items():
        if not (folder / name).exists():
            _clone(repository, folder / name)
    _write_pipeline_script(folder / "tutorials")
    _write_tiny_data(folder)
    python = folder / "venv/bin/python"
    if not python.exists():
        _install(python)
    return python


def _clone(repository: Repository, target: Path) -> None:
    subprocess.run(["git", "clone", "--filter=blob:none", "--no-checkout", repository.url, target], check=True)
    subprocess.run(["git", "-C", target, "checkout", repository.commit, "--", *repository.paths], check=True)


def _install(python: Path) -> None:
    """An environment on top of this one, so that torch is not downloaded again."""
    home = python.parent.parent
    venv.create(home, with_pip=True, symlinks=True)
    inherited = [path for path in sys.path if path in site.getsitepackages() or path.endswith("site-packages")]
    (next(home.glob("lib/*/site-packages")) / "refshard.pth").write_text("\n".join(inherited))
    subprocess.run([python, "-m", "pip", "install", "--quiet", f"torch=={version('torch')}", *PACKAGES], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", *WITHOUT_THEIR_PINS], check=True)


def _write_pipeline_script(folder: Path) -> None:
    """The tutorial is a page, and its script is the page's code blocks in order."""
    page = (folder / "intermediate_source/pipelining_tutorial.rst").read_text()
    script = "".join(map(textwrap.dedent, re.findall(r"\.\. code:: python\n((?:\n| .*\n)+)", page)))
    for size, tiny in _TINY_PIPELINE.items():
        script = script.replace(size, tiny)
    (folder / "pipelining_tutorial.py").write_text(script)


def _write_tiny_data(folder: Path) -> None:
    random = np.random.default_rng(0)
    tokens, texts = folder / "nanoGPT/data/tiny", folder / "torchtitan/tiny"
    for each in (tokens, texts):
        each.mkdir(exist_ok=True)
    for split in ("train", "val"):
        random.integers(64, size=4096, dtype=np.uint16).tofile(tokens / f"{split}.bin")
    (tokens / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 64}))
    lines = (json.dumps({"text": " ".join(map(str, random.integers(1000, size=20)))}) for _ in range(256))
    (texts / "data.json").write_text("\n".join(lines))
