"""A URL's login and query reach the server, and nothing that refshard shows or writes."""

import base64
import shutil
import traceback

import pytest

from refshard.errors import RefshardError
from refshard.models.model import read_model
from refshard.storage import open_checkpoint
from refshard.storage.findings import brief
from refshard.storage.records.unpickle import Opaque
from refshard.text import quoted, shown_url, without_secrets
from tests.storage.samples import BASIC, DAMAGED
from tests.storage.servers import index_pages

# The password is long, so that a message which is cut short would end inside it.
PASSWORD, SIGNATURE = "hunter2" * 15, "sesame%2F42"
SECRETS = "alice", "hunter", "sesame"
PLACED = "--mesh", "2", "--placements", "R"
on_the_web = pytest.mark.parametrize("store", ["web"], indirect=True)


def signed(url):
    return f"{url.replace('://', f'://alice:{PASSWORD}@')}?X-Amz-Signature={SIGNATURE}"


def assert_no_secret(text):
    assert not [secret for secret in SECRETS if secret in text], text


def commands(url, out):
    return [
        ["ckpt", "inspect", url],
        ["ckpt", "verify", url],
        ["ckpt", "diff", url, url],
        ["ckpt", "plan-load", url, *PLACED],
        ["ckpt", "reshard", url, out / "resharded", *PLACED],
        ["ckpt", "export", url, out / "exported", "--format", "hf"],
        ["shapes", url, "--out", out / "shapes.json"],
        ["layout", url, *PLACED],
        ["redistribute", url, "--mesh", "2", "--from", "S(0)", "--to", "R"],
        ["reads", url, "--to-mesh", "2", "--to", "R"],
    ]


def wants_the_secrets(request):
    login = "Basic " + base64.b64encode(f"alice:{PASSWORD}".encode()).decode()
    return (request.headers["Authorization"] != login or "=sesame" not in request.path) and request.reply(401)


@on_the_web
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_no_result_or_written_file_has_them(store, flags, cli, tmp_path):
    shutil.copytree(BASIC, store.folder, dirs_exist_ok=True)
    store.fault = wants_the_secrets
    for command in commands(signed(store.url), tmp_path):
        result = cli(*command, *flags)
        assert result.status == 0, result.stderr
        assert_no_secret(result.stdout + result.stderr)
    assert_no_secret(str([path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]))
    assert f"{store.url.replace('://', '://***@')}?***" in cli("ckpt", "verify", signed(store.url), *flags).stdout
    assert_no_secret(repr(open_checkpoint(signed(store.url))))


def repeats_the_request(request):
    request.send_response(400, f"Bad {request.path} from {PASSWORD}")
    request.send_header("Content-Length", "0")
    request.end_headers()
    return True


FAULTS = {
    "damage": lambda _: False,
    "nothing there": lambda request: request.reply(404),
    "refusal": lambda request: request.reply(403),
    "busy": lambda request: request.reply(503),
    "busy for data": lambda request: "Range" in request.headers and request.reply(503),
    "echo": repeats_the_request,
    "endless redirects": lambda request: request.reply(302, Location="/elsewhere?token=sesame-too"),
}


@on_the_web
@pytest.mark.parametrize("fault", FAULTS)
def test_no_error_or_traceback_has_them(store, fault, cli, tmp_path):
    shutil.copytree(DAMAGED / "drop-file", store.folder, dirs_exist_ok=True)
    store.fault, url = FAULTS[fault], signed(store.url)
    for command in commands(url, tmp_path)[1 :: 1 if fault == "damage" else 4]:
        result = cli(*command)
        assert_no_secret(result.stdout + result.stderr)
    with pytest.raises(RefshardError) as caught:
        read_model(url), open_checkpoint(url)["w.row"].read()
    assert_no_secret("".join(traceback.format_exception(caught.value)) + repr(caught.value))


@on_the_web
def test_a_parents_checkpoints_are_listed_without_them(store, cli):
    shutil.copytree(BASIC, store.folder / "step-1")
    store.fault = index_pages
    result = cli("ckpt", "verify", store.url.replace("://", f"://alice:{PASSWORD}@"))
    assert f"'{store.url.replace('://', '://***@')}/step-1'" in result.stderr
    assert_no_secret(result.stderr)


@on_the_web
def test_a_url_in_the_wrong_place_or_misspelt(store, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, host = signed(store.url), f"127.0.0.1:{store.server.port}"
    for command in (
        [url],
        ["ckpt", "verify", BASIC, url],
        ["ckpt", "verify", BASIC, f"--timeout={url}"],
        ["ckpt", "inspect", BASIC, "--key", url],
        ["ckpt", "export", BASIC, url],
        ["ckpt", "export", BASIC, url, "--format", "hf"],
        ["ckpt", "export", BASIC, "out", "--format", "hf", "--config", url],
        ["ckpt", "reshard", BASIC, url, *PLACED],
        ["shapes", BASIC, "--out", url],
        ["redistribute", "4", "--mesh", "2", "--from", "R", "--to", "R", "--topology", url],
        *(["ckpt", "verify", f"http://alice:hunter{mark}hunter@{host}/x"] for mark in "/?#["),
        *(["ckpt", "verify", f"{scheme}://alice:hunter/hunter@{host}/x"] for scheme in ("s3", "gs", "hf", "htp")),
    ):
        result = cli(*command)
        assert result.status == 2 and "internal error" not in result.stderr, command
        assert_no_secret(result.stdout + result.stderr)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://token@host/a", "https://***@host/a"),
        ("https://me:p@ss@host:80/a@b?x=c@d", "https://***@host:80/a@b?***"),
        ("https://me:two words/@host/a b?x", "https://***@host/a b?***"),
        ("HTTPS://me:pw@[::1]:80/a", "HTTPS://***@[::1]:80/a"),
        ("https:/me:pw@host/a?x", "https:/***@host/a?***"),
        ("zip://a::ftp://me:pw@host/b.zip", "zip://a::ftp://***@host/b.zip"),
        *(
            (same, same)
            for same in ("hf://a/b@main/c", "http://h:80/a@b", "http://[::1]/a@b", "file:///a?b", "a:b@c?d")
        ),
    ],
)
def test_what_is_hidden(url, shown):
    assert (shown_url(url), quoted(url)) == (shown, repr(shown))
    assert " " in url or without_secrets(f"at '{url}', 503") == f"at '{shown}', 503"
    assert " " in url or without_secrets(f"({url}).") == f"({shown})."


def test_a_url_among_a_checkpoints_values():
    url = signed("https://host/data")
    assert_no_secret(brief([url, {"data": url.encode()}, Opaque("Args", (url,))]) + quoted([url]))
