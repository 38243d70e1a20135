"""From a path or a URL to its source."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from refshard.errors import InputError, UnavailableError
from refshard.storage.sources.local import LocalFolder
from refshard.storage.sources.source import Source
from refshard.text import shown_url

DEFAULT_TIMEOUT = 60.0


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][\w+:-]*://", path) is not None


def open_source(path: str, storage_options: Mapping[str, Any], timeout: float) -> tuple[Source, str | None]:
    """The folder at `path`; or, where that is a file, its folder and its name."""
    if not 0 < timeout < 10**6:
        raise InputError(f"the timeout is {timeout}, but must be a number of seconds above 0 and under a million.")
    local = path.removeprefix("file://")
    found = _open_url(path, storage_options, timeout) if is_url(local) else _open_local(local)
    if found is None:
        raise InputError(
            f"{shown_url(path)!r} does not exist. Give a checkpoint's folder, or a .safetensors or torch.save file."
        )
    return found


def _open_local(path: str) -> tuple[Source, str | None] | None:
    given = Path(os.path.expanduser(path))
    if not path or not os.path.exists(given):
        return None
    return (LocalFolder(given), None) if given.is_dir() else (LocalFolder(given.parent, given), given.name)


def _open_url(url: str, storage_options: Mapping[str, Any], timeout: float) -> tuple[Source, str | None] | None:
    from refshard.storage.sources.connection import Connection
    from refshard.storage.sources.remote import RemoteFolder
    from refshard.storage.sources.stores import GoogleFolder, HubFolder, S3Folder
    from refshard.storage.sources.web import WebFolder

    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    try:
        import fsspec

        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        advice = "Install the `fsspec` extra: in a clone, pip install '.[fsspec]'"
        raise UnavailableError(f"{scheme}:// needs a package that is missing ({error}). {advice}") from None
    except ValueError:
        raise InputError(f"fsspec knows no {scheme}://. Use s3://, gs://, hf://, https:// or a local path.") from None
    _check_login(url, scheme)
    connection = Connection(url, timeout)
    # Making a client can itself wait on the network, for credentials.
    connection.files, path = connection.ask(lambda: fsspec.url_to_fs(f"{scheme}://{rest}", **storage_options))
    # fsspec shares clients, and an old listing would make a rewritten file look damaged.
    connection.files.invalidate_cache()
    kinds: dict[str, type[RemoteFolder]] = {
        "http": WebFolder, "https": WebFolder, "s3": S3Folder, "s3a": S3Folder, "gs": GoogleFolder,
        "gcs": GoogleFolder, "hf": HubFolder,
    }  # fmt: skip
    return kinds.get(scheme, RemoteFolder).open(connection, path)


def _check_login(url: str, scheme: str) -> None:
    """A client would take a part of a misplaced password for a host or a bucket, and send it or repeat it."""
    shown = shown_url(url)
    has_login = shown.partition("://")[2].startswith("***@")
    if has_login and scheme in ("s3", "s3a", "gs", "gcs", "hf"):
        raise InputError(
            f"{shown!r} has a login, which {scheme}:// does not take. Give it as that store's client does."
        )
    try:
        is_sound = not (has_login or scheme in ("http", "https")) or ("@" in urlsplit(url).netloc) == has_login
    except ValueError:
        is_sound = False
    if not is_sound:
        raise InputError(f"{shown!r} is not a valid URL. In a password, write / ? # [ ] as %2F %3F %23 %5B %5D.")
