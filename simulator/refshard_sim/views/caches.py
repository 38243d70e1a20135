"""Download and compile caches, which all runs share with the user."""

import contextlib
import getpass
import os
import re
import shutil
import site
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from refshard_sim.views.view import Change


class _Cache(NamedTuple):
    variables: tuple[str, ...]
    """The environment variables that name the folder itself."""
    default: str
    entries: str
    """A pattern for what the library puts there. A variable may name a folder that holds the user's own files too."""


def _caches() -> list[_Cache]:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hub = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    torch = os.environ.get("TORCH_HOME") or f"{caches}/torch"
    triton = os.environ.get("TRITON_HOME") or "~"
    inductor = f"{tempfile.gettempdir()}/torchinductor_{_user()}"
    return [
        _Cache(("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), f"{hub}/hub", r"\w+s--.+|version.*\.txt|blobs|tmp\w+"),
        _Cache(("HF_XET_CACHE",), f"{hub}/xet", r"https?_.+|logs"),
        _Cache(("HF_DATASETS_CACHE",), f"{hub}/datasets", r".+___.+|.+\.lock|downloads"),
        _Cache((), f"{torch}/hub", r"checkpoints|trusted_list|.+_.+_.+"),
        _Cache(("PYTORCH_KERNEL_CACHE_PATH",), f"{caches}/torch/kernels", r".+_arch\d.+"),
        _Cache(("TORCH_EXTENSIONS_DIR",), f"{caches}/torch_extensions", r"py\d+\w+"),
        _Cache(("TORCHINDUCTOR_CACHE_DIR",), inductor, r"\w\w|aot\w+|cache|fxgraph|locks|triton|precompiled_headers"),
        _Cache(("TRITON_CACHE_DIR",), f"{triton}/.triton/cache", r"[\w-]{32,}"),
        _Cache(("CUDA_CACHE_PATH",), "~/.nv/ComputeCache", r"[0-9a-f]|index"),
    ]


def _user() -> str:
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"


def shared_caches(words: Iterable[str]) -> list[str]:
    """The real paths of the caches, less any that holds the working folder or a path among a command's `words`."""
    own = [os.getcwd(), "~", tempfile.gettempdir(), *(word.rpartition("=")[2] for word in words if "\0" not in word)]
    own_paths = [_real(path) for path in own]
    return [str(folder) for folder in _folders() if not any(path.is_relative_to(folder) for path in own_paths)]


def _folders() -> Iterator[Path]:
    for cache in _caches():
        named = next(filter(None, map(os.environ.get, cache.variables)), None)
        path = named or cache.default
        # Many people have a folder of their own that is called datasets, and HF_HOME may be just above it.
        is_doubtful = named or os.path.islink(os.path.expanduser(path)) or path.endswith("/datasets")
        if not is_doubtful or _holds_only(_real(path), cache.entries):
            yield _real(path)


def _real(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _holds_only(folder: Path, entries: str) -> bool:
    try:
        names = os.listdir(folder)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    # A data set's folder has any name, but comes with a lock that spells out its path.
    locks = " ".join(name for name in names if name.endswith(".lock"))
    return all(re.fullmatch(rf"{entries}|\.locks|CACHEDIR\.TAG", name) or f"_{name}_" in locks for name in names)


def share_new_entries(changes: Iterable[Change], caches: Sequence[str]) -> None:
    """Give later runs what a finished one has cached in its own layer.

    That is the bytecode of installed packages, and the whole of a cache that did not exist when it started.
    """
    try:
        written = {change.path: change.source for change in changes if change.kind == "written"}
    except OSError:  # The run has locked a folder, or another of its ranks is still at work. That only costs time.
        return
    libraries = [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)]
    libraries += [folder for folder in sys.path if folder.endswith("site-packages")]  # Those of a base environment.
    in_library = tuple(os.path.realpath(folder) + os.sep for folder in libraries)
    in_cache = tuple(folder + os.sep for folder in caches)
    for path, source in written.items():
        folder, name = os.path.split(path)
        module = os.path.join(os.path.dirname(folder), name.partition(".")[0] + ".py")
        is_bytecode = folder.endswith("/__pycache__") and name.endswith(".pyc") and path.startswith(in_library)
        if (is_bytecode and module not in written) or (path.startswith(in_cache) and not os.path.lexists(path)):
            _publish(source, path)


def _publish(source: str, path: str) -> None:
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="tmp", dir=os.path.dirname(path)) as staging:
            os.replace(shutil.copy2(source, staging, follow_symlinks=False), path)
