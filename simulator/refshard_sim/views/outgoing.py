"""Keeping a run's results off other machines: trackers are switched off, and an upload stops the run.

Every Python that a run starts loads this file too, so it imports only the standard library, and little of that.
"""

from __future__ import annotations

import functools
import os
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, NoReturn

_STOP_FILE = "REFSHARD_STOP_FILE"
_SWITCHES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "offline",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DVC_STUDIO_OFFLINE": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Without these, MLflow and Trackio keep to local files.
_REMOTES = (
    *("MLFLOW_RUN_ID", "MLFLOW_PARENT_RUN_ID", "MLFLOW_EXPERIMENT_ID", "TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL"),
    *("TRACKIO_DATASET_ID", "TRACKIO_BUCKET_ID", "TRACKIO_WEBHOOK_URL"),
)

# Stores and hubs also read by POST, and so do servers that a script may need, such as one that scores its samples.
_WRITING_POST = (
    r"[?&](uploads|uploadId|delete|comp=batch)\b|/storage/v1\b"  # S3, Azure and GCS
    r"|/api/(repos|models|datasets|spaces|buckets|kernels|collections)\b(?!.*/paths-info\b)"  # Hugging Face
    r"|/api/2\.0/mlflow(?!.*/(search|get))|/clientlib/|/api/rest/v2/write/|/tracking/"  # MLflow, Comet and Aim
)
_ASKS_FOR_CREDENTIALS = "/latest/api/token"
_NOT_OVER_HTTP = frozenset({"sftp", "ssh", "ftp", "smb", "hdfs", "arrow_hdfs", "gs", "gcs"})
_FSSPEC_WRITES = ("rm", "rm_file", "rmdir", "mv", "copy", "cp_file", "pipe", "pipe_file", "touch")
_STORE_TOOLS = frozenset({"aws", "s3cmd", "s5cmd", "gsutil", "gcloud", "azcopy", "rclone"})
_COPYING = frozenset({"cp", "copy", "copyto", "sync", "rsync", "put", "rcat", "pipe"})
_REMOVING = frozenset({"rm", "rb", "mb", "mv", "move", "moveto", "del", "delete", "deletefile", "purge", "remove"})


def isolate(folder: str, stop_file: str) -> None:
    """Switch trackers off and refuse uploads, here and in children. Trackers with no switch write in `folder`."""
    for name in _REMOTES:
        os.environ.pop(name, None)
    startup = os.path.join(os.path.dirname(__file__), "startup")
    os.environ.update(_SWITCHES, MLFLOW_TRACKING_URI=os.path.join(folder, "mlruns"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH"))))
    os.environ[_STOP_FILE] = stop_file
    refuse_uploads()


def refuse_uploads() -> None:
    """Guard each library that can send, now or once it is imported."""
    _before(os, "system", _check_command)
    for name in _GUARDS.keys() & sys.modules.keys():
        _GUARDS[name](sys.modules[name])
    sys.meta_path.insert(0, _GuardingFinder())


class _GuardingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _GUARDS:
            return None
        others = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_guard(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # One loader may serve many modules.
                    _GUARDS[name](module)

            spec.loader.exec_module = execute_and_guard  # type: ignore[method-assign]
        return spec


def _stop(action: str, place: str) -> NoReturn:
    """End the run. An exception would not do, since the script could catch it and train on in another way."""
    shown = re.sub(r"(?<=//)[^/]*@|[?#].*", "", place)
    reason = (
        f"The script tried to write outside this machine ({action} {shown}). Nothing was sent, and the run was "
        "stopped. Turn the script's uploads off, or give it a local folder, where its writes stay private."
    )
    try:
        with open(os.environ[_STOP_FILE], "ab") as file:
            file.write(os.fsencode(reason) + b"\0")
    finally:
        os.kill(os.getpid(), 9)
    raise SystemExit(reason)


def _before(owner: object, name: str, check: Callable[..., None]) -> None:
    """Run `check` before each call of a function, if the library has one of that name."""
    original = getattr(owner, name, None)
    if original is not None:

        @functools.wraps(original)
        def checked(*args: Any, **kwargs: Any) -> Any:
            check(*args, **kwargs)
            return original(*args, **kwargs)

        setattr(owner, name, checked)


def _check_request(method: str, url: str) -> None:
    method = method.upper()
    if method == "POST":
        is_write = bool(re.search(_WRITING_POST, url))
    else:
        is_write = method in ("PUT", "PATCH", "DELETE") and not url.endswith(_ASKS_FOR_CREDENTIALS)
    if is_write or "/xet-write-token" in url:  # With that token, a client in Rust would do the upload.
        _stop(method, url)


def _guard_http_client(module: Any) -> None:
    def check(connection: Any, method: str, url: str, *_: object, **__: object) -> None:
        _check_request(method, f"{connection.host}:{connection.port}{url}" if url.startswith("/") else url)

    _before(module.HTTPConnection, "putrequest", check)


def _guard_httpx(module: Any) -> None:
    def check(_: object, request: Any) -> None:
        _check_request(request.method, str(request.url))

    _before(getattr(module, "HTTPTransport", None), "handle_request", check)
    _before(getattr(module, "AsyncHTTPTransport", None), "handle_async_request", check)


def _guard_aiohttp(module: Any) -> None:
    def check(_: object, method: str, str_or_url: object, **__: object) -> None:
        _check_request(method, str(str_or_url))

    _before(getattr(module, "ClientSession", None), "_request", check)


def _guard_fsspec(module: Any) -> None:
    def guard(files: Any, *_: object, **__: object) -> None:
        protocol = files.protocol if isinstance(files.protocol, str) else files.protocol[0]

        def refuse(path: object = "", *_: object, **__: object) -> None:
            _stop("to", f"{protocol}://{str(path).rpartition('://')[2]}")

        def check_open(path: object, mode: str = "rb", *_: object, **__: object) -> None:
            if set(mode) & set("wax+"):
                refuse(path)

        if protocol in _NOT_OVER_HTTP:
            _before(files, "open", check_open)
            for name in ("put", "put_file"):
                _before(files, name, lambda lpath, rpath, *_, **__: refuse(rpath))
            for name in _FSSPEC_WRITES:
                _before(files, name, refuse)

    _before(module.AbstractFileSystem, "__init__", guard)


def _check_command(command: object, *_: object, **__: object) -> None:
    """Stop a command that writes through a store's own tool. Those are not all written in Python."""
    parts = command if isinstance(command, (list, tuple)) else [command]
    line = " ".join(os.fsdecode(part) for part in parts if isinstance(part, (str, bytes, os.PathLike)))
    for simple in re.split(r"[;&|\n]|\d?>", line):
        words = [word.strip("'\"") for word in simple.split()]
        tool = next((name for name in map(os.path.basename, words) if name in _STORE_TOOLS), None)
        for before, word, after in zip(words, words[1:], [*words[2:], "--"]) if tool else ():
            if not re.match(r"[\w-]*:" if tool == "rclone" else r"\w+://", word) or before.startswith("--endpoint"):
                continue
            is_last = after.startswith("-") and after != "-" and (before not in _COPYING or after == "--")
            if _REMOVING.intersection(words) or (is_last and _COPYING.intersection(words)):
                _stop(f"{tool}, to", word)


def _guard_subprocess(module: Any) -> None:
    _before(module.Popen, "__init__", lambda _, args, *__, **___: _check_command(args))


def _force(owner: object, name: str, **forced: object) -> None:
    """Force some keywords of a function, since a tracker lets the script's own argument overrule its variable."""
    if (original := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: original(*args, **{**kwargs, **forced})))


def _guard_comet(module: Any) -> None:
    _force(module, "start", online=False)
    if hasattr(module, "Experiment"):
        _force(module.Experiment, "__init__", disabled=True)


def _guard_mlflow(module: Any) -> None:
    original: Any = getattr(module, "set_tracking_uri", None)

    def set_unless_remote(uri: object) -> None:
        if not re.match(r"(?!file:|sqlite:)[\w+]+://|databricks", str(uri)):
            original(uri)

    if original:
        module.set_tracking_uri = set_unless_remote


_GUARDS: dict[str, Callable[[Any], None]] = {
    "http.client": _guard_http_client,
    "httpx": _guard_httpx,
    "httpx2": _guard_httpx,
    "aiohttp": _guard_aiohttp,
    "fsspec.spec": _guard_fsspec,
    "subprocess": _guard_subprocess,
    "wandb": lambda module: _force(module, "init", mode="disabled"),
    "swanlab": lambda module: _force(module, "init", mode="disabled"),
    "neptune": lambda module: _force(module, "init_run", mode="offline"),
    "comet_ml": _guard_comet,
    "mlflow": _guard_mlflow,
}
