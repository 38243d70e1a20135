"""What a store calls transient is asked again, and nothing that stands in for a file's bytes is taken for them."""

import shutil
import socket
import threading

import pytest

from tests.storage.samples import INTACT, WRITERS, safetensors_bytes
from tests.storage.servers import index_pages

FILE = "torch-save.pt"
PAGE = b"<!DOCTYPE html><title>Sign in</title>"


@pytest.fixture
def url(store):
    shutil.copy(WRITERS / FILE, store.folder)
    return f"{store.url}/{FILE}"


@pytest.fixture
def assert_exports(url, cli, tmp_path):
    def run(*flags):
        out = tmp_path / "out.safetensors"
        result = cli("ckpt", "export", url, out, *flags)
        assert result.status == 0, result.stderr
        assert safetensors_bytes(out) == safetensors_bytes(WRITERS / f"{FILE}.expected.safetensors")
        out.unlink()

    return run


def first_times(answer, key, times=1):
    """A fault that meets the first few of each distinct request."""
    seen = []

    def fault(request):
        seen.append(key(request))
        return answer(request) if seen.count(key(request)) <= times else None

    return fault


def of_web(request):
    return request.command, request.path, request.headers.get("Range")


def status(code, **headers):
    return lambda request: request.reply(code, **headers)


def hang_up(request):
    request.close_connection = True
    request.connection.shutdown(socket.SHUT_RDWR)
    return True


def hang_up_midway(request):
    request.wfile.write(b"HTTP/1.1 206 Partial\r\nContent-Length: 100000\r\n\r\nPK")
    return hang_up(request)


@pytest.mark.parametrize("store", ["web", "gs", "hf"], indirect=True)
def test_each_request_may_fail_in_passing(store, assert_exports, pauses):
    answers = [*map(status, (408, 429, 500, 502, 503, 504)), hang_up] if store.kind == "web" else [status(503), hang_up]
    for answer in answers:
        store.fault = first_times(answer, of_web, 2)
        pauses.clear()
        assert_exports()
        assert pauses
    store.fault = first_times(lambda request: "Range" in request.headers and hang_up_midway(request), of_web)
    assert_exports()


@pytest.mark.parametrize("store", ["s3"], indirect=True)
@pytest.mark.parametrize(("code", "name"), [(503, "ServiceUnavailable"), (400, "RequestTimeout")])
def test_each_request_to_s3_may_fail_in_passing(store, code, name, assert_exports, pauses):
    body = f"<Error><Code>{name}</Code></Error>"
    answer = f"HTTP/1.1 {code} No\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    store.server.intercept = first_times(
        lambda request: answer if code == 503 or request.startswith(b"GET") else None,
        lambda request: tuple(line for line in request.split(b"\r\n") if line.startswith((b"GET", b"HEAD", b"Range"))),
    )
    assert_exports()
    assert pauses


@pytest.mark.parametrize("store", ["web"], indirect=True)
def test_a_request_that_stalls_is_made_again(store, assert_exports):
    stalled, release = threading.Semaphore(), threading.Event()
    store.fault = lambda request: "Range" in request.headers and stalled.acquire(False) and release.wait(60)
    try:
        assert_exports("--timeout", "1")
    finally:
        release.set()


@pytest.mark.parametrize("store", ["web"], indirect=True)
def test_pauses_grow_and_end_and_a_refusal_gets_none(store, url, cli, pauses):
    store.fault = status(503)
    result = cli("ckpt", "verify", url)
    assert result.status == 2 and "503" in result.stderr and "(tried 7 times)" in result.stderr
    assert pauses == sorted(pauses) and 7 < sum(pauses) < 16
    for code in (400, 401, 403, 404, 501):
        pauses.clear()
        store.fault = lambda request, code=code: "Range" in request.headers and request.reply(code)
        assert (cli("ckpt", "verify", url).status, pauses) == (2, [])


@pytest.mark.parametrize("store", ["web", "hf"], indirect=True)
def test_retry_after_is_obeyed_up_to_the_timeout(store, assert_exports, pauses):
    for asked, taken in ((20, 20), (5000, 60)):
        pauses.clear()
        busy = first_times(status(429, Retry_After=asked), of_web, 2)
        store.fault = lambda request, busy=busy: "Range" in request.headers and busy(request)
        assert_exports()
        assert set(pauses) == {taken}


@pytest.mark.parametrize("store", ["web"], indirect=True)
def test_a_busy_index_page_is_not_an_empty_one(store, cli):
    shutil.copytree(INTACT / "dev-hf-distributed", store.folder, dirs_exist_ok=True)
    (store.folder / "model.safetensors.index.json").unlink(missing_ok=True)
    busy = first_times(lambda request: request.path.endswith("/") and request.reply(429), of_web)
    store.fault = lambda request: busy(request) or index_pages(request)
    assert cli("ckpt", "verify", store.url).status == 0


def asked_for(request):
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    return first, last + 1 - first


def page_of_the_ranges_length(request, kind="text/html"):
    length = asked_for(request)[1]
    return request.reply(200, PAGE.ljust(length)[:length], kind)


def another_range(request):
    first, length = asked_for(request)
    return request.reply(206, bytes(length), Content_Range=f"bytes {first + 1}-{first + length}/*")


IMPOSTORS = [
    lambda request: request.reply(200, PAGE * 2000, "text/html"),
    lambda request: request.reply(302, Location="/login"),
    page_of_the_ranges_length,
    lambda request: page_of_the_ranges_length(request, "application/octet-stream"),
    lambda request: request.reply(200, b'{"error": "log in"}'.ljust(asked_for(request)[1]), "application/json"),
    another_range,
]


@pytest.mark.parametrize("store", ["web", "gs", "hf"], indirect=True)
def test_a_login_page_in_answer_to_a_range_is_not_damage(store, url, cli):
    for impostor in IMPOSTORS:

        def fault(request, impostor=impostor):
            if request.name == "login":
                return request.reply(200, PAGE * 2000, "text/html")
            return "Range" in request.headers and impostor(request)

        store.fault = fault
        result = cli("ckpt", "verify", url)
        assert (result.status, result.stdout) == (2, "") and "login" in result.stderr, result.stderr


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_login_page_in_place_of_s3(store, url, cli):
    answer = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: text/html\r\nContent-Length: 64\r\n\r\n"
    store.server.intercept = lambda request: answer + PAGE.ljust(64) if b"Range:" in request else None
    result = cli("ckpt", "verify", url)
    assert (result.status, result.stdout) == (2, "") and "login" in result.stderr
