"""Checkpoints at URLs. Every server is started here, on loopback."""

import pickle
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

from refshard.dtypes import same_bits
from refshard.errors import UnavailableError
from refshard.layout import Mesh
from refshard.layout.patterns import PlacementRules
from refshard.storage import open_checkpoint
from refshard.storage.tools.diff import diff
from refshard.storage.tools.reshard import reshard
from refshard.storage.tools.summary import summarize
from refshard.storage.tools.verify import verify
from tests.storage import servers
from tests.storage.samples import BASIC, DAMAGED, INTACT, WRITERS, copy_of

config = pytest.importorskip("fsspec.config")
pytestmark = pytest.mark.usefixtures("nothing_but_loopback", "pauses")

WEIGHTS = {f"w{number}": np.full((2048, 512), number, np.float32) for number in range(4)}
SAFETENSORS = ["dev-hf-consolidated", "dev-hf-distributed"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    bucket = shutil.copytree(WRITERS, root / "bucket")
    shutil.copytree(DAMAGED, bucket / "damaged")
    for name in SAFETENSORS:
        copy_of(INTACT / name, bucket)
    shutil.copytree(BASIC, bucket / "run 1/step=5")
    save_file(WEIGHTS, bucket / "large.safetensors")
    reshard(open_checkpoint(bucket / "large.safetensors"), bucket / "large", PlacementRules(Mesh(4), "S(0)"))
    return root


@pytest.fixture(scope="module")
def s3_relay(root):
    servers.require_s3_server()
    with servers.s3_server(root, "MD5") as port, servers.serving(servers.Relay, target=port, delay=0) as relay:
        yield relay


@pytest.fixture
def s3(s3_relay, monkeypatch):
    monkeypatch.setitem(config.conf, "s3", servers.s3_options(s3_relay.port))
    s3_relay.requests.clear()
    return s3_relay


@pytest.fixture
def web(root):
    with servers.serving(servers.Web, root=root, intercept=lambda _: False) as server:
        server.url = f"http://127.0.0.1:{server.port}/bucket"
        yield server


def assert_reads_as_on_disk(url, path, **options):
    remote, local = open_checkpoint(url, storage_options=options), open_checkpoint(path)
    assert summarize(remote) == summarize(local) | {"path": url.replace("?signature=x", "?***")}
    assert verify(remote) == verify(local)
    assert diff(remote, local).equal_keys == len(local)


def fetched(server):
    return sum(request[2] + 1 - request[1] for request in server.requests if len(request) == 3)


@pytest.mark.parametrize(
    "name", ["accelerate", "zstd", "dcp-safetensors", "torch-save.pt", *SAFETENSORS, "run 1/step=5/"]
)
def test_s3(name, s3, root):
    assert_reads_as_on_disk(f"s3://bucket/{name}", root / "bucket" / name)


@pytest.mark.parametrize("name", ["accelerate", "dev-hf-distributed", "run 1/step=5/"])
def test_a_web_server_with_index_pages(name, web, root):
    web.intercept = servers.index_pages
    assert_reads_as_on_disk(f"{web.url}/{name.replace(' ', '%20')}", root / "bucket" / name)


@pytest.mark.parametrize("name", ["lightning", "per-rank", "dev-hf-consolidated", "torch-save.pt"])
def test_a_web_server_that_lists_nothing_and_wants_a_signature(name, web, root):
    web.intercept = lambda request: not request.path.endswith("?signature=x") and request.reply(403)
    assert_reads_as_on_disk(f"{web.url}/{name}?signature=x", root / "bucket" / name)


@pytest.mark.parametrize("name", ["zstd", "torch-save.pt"])
def test_a_mock_of_google_cloud_storage(name, web, root):
    pytest.importorskip("gcsfs")
    web.intercept, options = servers.gcs_api, {"token": "anon", "project": "none"}
    options["endpoint_url"] = f"http://127.0.0.1:{web.port}"
    assert_reads_as_on_disk(f"gs://bucket/{name}", root / "bucket" / name, **options)


@pytest.mark.parametrize("name", ["dev-hf-consolidated", "torch-save.pt"])
def test_a_mock_of_the_hugging_face_hub(name, web, root, monkeypatch):
    web.intercept, endpoint = servers.hub_api, f"http://127.0.0.1:{web.port}"
    servers.point_hub_at(endpoint, monkeypatch)
    assert_reads_as_on_disk(f"hf://owner/model/bucket/{name}", root / "bucket" / name, endpoint=endpoint, token=False)
    web.requests.clear()
    open_checkpoint("hf://owner/model/bucket/large.safetensors", storage_options={"endpoint": endpoint, "token": False})
    assert 0 < fetched(web) < 1000


@pytest.mark.parametrize(
    "name", ["drop-chunk", "flip-bit", "drop-file", "truncate-half", "truncate-empty", "no-metadata"]
)
def test_damage_is_the_same_at_a_url(name, s3, web, cli):
    expected = cli("ckpt", "verify", DAMAGED / name, "--json").json["findings"]
    for url in (f"s3://bucket/damaged/{name}", f"{web.url}/damaged/{name}"):
        result = cli("ckpt", "verify", url, "--json")
        assert (result.status, result.json["findings"]) == (1, expected)


def test_only_what_is_needed_is_fetched(s3, root, cli, tmp_path):
    assert cli("ckpt", "inspect", "s3://bucket/large").status == 0
    assert fetched(s3) == (root / "bucket/large/.metadata").stat().st_size
    for name in ("large", "large.safetensors"):
        tensor = pickle.loads(pickle.dumps(open_checkpoint(f"s3://bucket/{name}")))["w2"]
        s3.requests.clear()
        assert same_bits(tensor[600:700], WEIGHTS["w2"][600:700])
        assert len(s3.requests) == 1 and 2**20 <= fetched(s3) < 2**20 + 2000
    s3.requests.clear()
    assert cli("ckpt", "export", "s3://bucket/large", tmp_path / "out.safetensors").status == 0
    assert fetched(s3) < 1.01 * 2**24 and len(s3.requests) < 20
    assert cli("ckpt", "diff", tmp_path / "out.safetensors", root / "bucket/large.safetensors").status == 0


@pytest.mark.parametrize("order", [list, sorted])
def test_a_loop_over_the_keys_is_read_ahead_of(order, web):
    remote, local = open_checkpoint(f"{web.url}/megatron-0.13"), open_checkpoint(WRITERS / "megatron-0.13")
    web.requests.clear()
    for key in order(remote.tensors):
        assert same_bits(np.asarray(remote[key]), local[key].read())
    assert len(web.requests) < len(remote.tensors)
    assert pickle.loads(pickle.dumps(remote))["iteration"] == 7


def test_requests_overlap(web):
    checkpoint, all_four = open_checkpoint(f"{web.url}/large"), threading.Barrier(4, timeout=30)
    web.intercept = lambda request: "Range" in request.headers and all_four.wait() is None
    assert same_bits(checkpoint["w1"].read(), WEIGHTS["w1"]) and not all_four.broken


def test_a_checkpoint_that_is_rewritten_is_listed_anew(s3, root, cli):
    for sample, status in ((DAMAGED / "drop-file", 1), (BASIC, 0)):
        shutil.copytree(sample, root / "bucket/latest", dirs_exist_ok=True)
        assert cli("ckpt", "verify", "s3://bucket/latest").status == status


def test_a_parent_lists_its_checkpoints(s3, cli):
    assert "'s3://bucket/run 1/step=5'" in cli("ckpt", "verify", "s3://bucket/run 1").stderr
    assert "does not exist" in cli("ckpt", "verify", "s3://bucket/absent").stderr


def assert_not_called_damaged(result, words):
    assert (result.status, result.stdout) == (2, "")
    assert "no sign of damage" in result.stderr and re.search(words, result.stderr)


def test_a_refused_login(s3, cli, monkeypatch):
    monkeypatch.setitem(config.conf, "s3", servers.s3_options(s3.port, "wrong"))
    assert_not_called_damaged(cli("ckpt", "verify", "s3://bucket/lightning", "--json"), "PermissionError")


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes the certificate")
def test_https_with_a_certificate_that_is_trusted_and_one_that_is_not(root, cli, tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", "key", "-out", "cert"], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with servers.serving(servers.Web, tls, root=root, intercept=lambda _: False) as server:
        url = f"https://127.0.0.1:{server.port}/bucket/zstd"
        assert_reads_as_on_disk(url, WRITERS / "zstd", ssl=ssl.create_default_context(cafile=tmp_path / "cert"))
        assert_not_called_damaged(cli("ckpt", "verify", url), "certificate")


def cut_short(request):
    request.close_connection = True
    return request.reply(206, b"PK", Content_Range=f"{request.headers.get('Range', '').replace('=', ' ')}/*")


@pytest.mark.parametrize("failing", ["", ".metadata", "__1_0.distcp", "common.pt"])
@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda request: request.reply(401), "401"),
        (lambda request: request.reply(403), "403"),
        (lambda request: request.reply(503), "503"),
        (lambda request: request.reply(200, b"Log in", "text/html"), "login"),
        (lambda request: "Range" in request.headers and request.reply(500), "500"),
        (lambda request: "Range" in request.headers and cut_short(request), "cut short"),
    ],
    ids=["401", "403", "503", "login page", "500 for data", "cut short"],
)
def test_a_failing_server_is_not_damage(answer, words, failing, web, cli, tmp_path):
    web.intercept = lambda request: request.name.endswith(failing) and answer(request)
    url, others = (
        f"{web.url}/megatron-0.13",
        (["diff", WRITERS / "megatron-0.13"], ["export", tmp_path / "o.safetensors"]),
    )
    for command, *more in (["verify"], *(others if words == "500" else ())):
        assert_not_called_damaged(cli("ckpt", command, url, *more), words)
    assert not list(tmp_path.iterdir())


def test_a_server_that_ignores_ranges(web, cli):
    web.intercept = lambda request: request.headers.__delitem__("Range")
    assert_not_called_damaged(cli("ckpt", "verify", f"{web.url}/large.safetensors"), "range requests")


def test_servers_that_never_answer_or_refuse_the_connection(cli):
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for server, timeout, words in ((silent, 0.2, "no answer came in 0.2 seconds"), (closed, 60, "Cannot connect")):
            url = f"http://127.0.0.1:{server.getsockname()[1]}/checkpoint"
            assert_not_called_damaged(cli("ckpt", "verify", url, "--timeout", timeout), words)


def test_without_fsspec(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(UnavailableError, match=re.escape("pip install '.[fsspec]'")):
        open_checkpoint("memory://checkpoint")
    assert open_checkpoint(f"file://{BASIC}")["step"] == 500
