import contextlib
import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.storage import servers


@pytest.fixture
def nothing_but_loopback(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in servers.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    servers.allow_only_loopback(monkeypatch)


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that refshard would have slept before trying again."""
    taken = []
    monkeypatch.setattr("refshard.storage.sources.connection.sleep", taken.append)
    return taken


@pytest.fixture(scope="session")
def s3_servers(tmp_path_factory):
    """The root, and a function that gives the port of its server with this kind of ETag."""
    root, ports = tmp_path_factory.mktemp("s3"), {}
    with contextlib.ExitStack() as stack:

        def port(etags):
            servers.require_s3_server()
            if etags not in ports:
                ports[etags] = stack.enter_context(servers.s3_server(root, etags))
            return ports[etags]

        yield root, port


WEB_VERSIONS = {"web": ["ETag"], "web-dates": ["Last_Modified"], "web-unversioned": []}


@pytest.fixture
def store(request, s3_servers, monkeypatch, nothing_but_loopback, pauses):
    """An empty `folder`, the `url` at which the store named by the parameter holds it, and its `server`.

    `fault(handler)` may answer first. The clients' own retries are off where they can be, and none sleeps.
    """
    kind, (root, s3_port), conf = request.param, s3_servers, pytest.importorskip("fsspec.config").conf
    (root / "bucket").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=root / "bucket"))
    name, api = f"bucket/{folder.name}", {"gs": servers.gcs_api, "hf": servers.hub_api}.get(kind, lambda _: False)
    store = SimpleNamespace(kind=kind, folder=folder, fault=lambda _: False)
    if kind.startswith("s3"):
        serving = servers.serving(servers.Relay, target=s3_port("MD5" if kind == "s3" else ""), delay=0)
    else:
        serving = servers.serving(servers.Web, root=root, intercept=lambda asked: store.fault(asked) or api(asked))
    with serving as store.server:
        endpoint = f"http://127.0.0.1:{store.server.port}"
        store.url = {"disk": str(folder), "fsspec": f"local://{folder}"}.get(kind, f"{endpoint}/{name}")
        if kind in WEB_VERSIONS:
            store.server.names_version = WEB_VERSIONS[kind]
        elif kind.startswith("s3"):
            once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}, "skip_instance_cache": True}
            monkeypatch.setitem(conf, "s3", servers.s3_options(store.server.port) | once)
            store.url = f"s3://{name}"
        elif kind == "gs":
            monkeypatch.setattr(pytest.importorskip("gcsfs.retry"), "is_retriable", lambda _: False)
            monkeypatch.setitem(conf, "gs", {"token": "anon", "project": "none", "endpoint_url": endpoint})
            store.url = f"gs://{name}"
        elif kind == "hf":
            servers.point_hub_at(endpoint, monkeypatch)
            clock = SimpleNamespace(**vars(time) | {"sleep": pauses.append})
            monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
            monkeypatch.setitem(conf, "hf", {"endpoint": endpoint, "token": False})
            store.url = f"hf://owner/model/{name}"
        yield store
