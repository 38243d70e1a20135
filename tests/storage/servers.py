"""Servers on loopback that hold a folder: a real S3 server, and a web server that also mimics GCS and a model hub."""

import contextlib
import http.server
import ipaddress
import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import zlib
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

KEY, SECRET = "test-key", "test-secret"

# With these, no client looks for credentials in a file or at a metadata service.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "no_proxy": "*",
    "NO_PROXY": "*",
}


def s3_options(port, secret=SECRET):
    return {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": secret}


def allow_only_loopback(monkeypatch):
    """Make a client that strays fail before it sends anything."""

    def guarded(function, host_of):
        def call(*args, **options):
            if not ipaddress.ip_address(host_of(*args)).is_loopback:  # A host's name raises too.
                raise ValueError(f"{host_of(*args)} is not this machine")
            return function(*args, **options)

        return call

    monkeypatch.setattr(socket, "getaddrinfo", guarded(socket.getaddrinfo, lambda host, *_: host))
    monkeypatch.setattr(socket.socket, "connect", guarded(socket.socket.connect, lambda _, address: address[0]))


def point_hub_at(endpoint, monkeypatch):
    hub = pytest.importorskip("huggingface_hub.constants")
    template = hub.HUGGINGFACE_CO_URL_TEMPLATE.replace(hub.ENDPOINT, endpoint)
    monkeypatch.setattr(hub, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hub, "ENDPOINT", endpoint)
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", False)


def require_s3_server():
    if not shutil.which("rclone") and not os.environ.get("REFSHARD_REQUIRE_S3"):
        pytest.skip("the S3 server is `rclone serve s3`, from rclone 1.65")


@contextlib.contextmanager
def s3_server(root, etags=""):
    """`rclone serve s3`, which checks signatures. Each folder of `root` is a bucket. Yields the port.

    With `etags="MD5"` it hashes a whole file for each request, which is too slow for large ones.
    """
    command = [shutil.which("rclone"), "serve", "s3", root, "--addr", "127.0.0.1:0", "--auth-key", f"{KEY},{SECRET}"]
    command += ["--config", os.devnull, "--dir-cache-time", "0s", "--etag-hash", etags, "--buffer-size", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield port
        finally:
            server.terminate()
            server.wait()


@contextlib.contextmanager
def serving(handler, tls=None, **settings):
    """A threaded server with these attributes, and a `requests` list of (file, first byte, last byte)."""

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 128

    with Server(("127.0.0.1", 0), handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        vars(server).update(settings, requests=[], port=server.server_address[1])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Relay(socketserver.BaseRequestHandler):
    """Passes requests on to the port `server.target`, each `server.delay` seconds late.

    `server.intercept(request's bytes)`, if it is set, may return an answer's bytes, after which the connection closes.
    """

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as target, contextlib.suppress(OSError):
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.answer, args=(target,), daemon=True).start()
            while data := self.request.recv(2**16):
                if request := re.match(rb"(?:GET|HEAD) (\S+)", data):
                    span = re.search(rb"(?i)range: bytes=(\d+)-(\d+)", data)
                    self.server.requests.append((request[1].decode(), *(map(int, span.groups()) if span else ())))
                    time.sleep(self.server.delay)
                    if (answer := getattr(self.server, "intercept", lambda _: None)(data)) is not None:
                        self.request.sendall(answer)
                        self.request.shutdown(socket.SHUT_RDWR)
                        break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def answer(self, target):
        buffer = memoryview(bytearray(2**20))
        with contextlib.suppress(OSError):
            while count := target.recv_into(buffer):
                self.request.sendall(buffer[:count])


class Web(http.server.BaseHTTPRequestHandler):
    """Serves `server.root` by ranges. `server.intercept(handler)` may answer a request first, and return True."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def reply(self, status, body=b"", kind="application/octet-stream", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "Content-Type": kind, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
        return True

    def reply_json(self, document):
        return self.reply(200, json.dumps(document).encode(), "application/json")

    def reply_file(self, name):
        path = self.server.root / name
        if not path.is_file():
            return self.reply(404)
        data, span = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        version = self.version_headers(path)
        if not span:
            return self.reply(200, data, **version)
        if int(span[1]) >= len(data):
            return self.reply(416)
        first, last = int(span[1]), min(int(span[2]), len(data) - 1)
        self.server.requests.append((name, first, last))
        return self.reply(206, data[first : last + 1], Content_Range=f"bytes {first}-{last}/{len(data)}", **version)

    def version_headers(self, path):
        """Those of `server.names_version`, if it is set."""
        status = path.stat()
        headers = {
            "ETag": f'"{generation(path)}"',
            "Last_Modified": self.date_time_string(status.st_mtime),
            "x_goog_generation": generation(path),
        }
        return {name: headers[name] for name in getattr(self.server, "names_version", headers)}

    @property
    def name(self):
        return unquote(urlsplit(self.path).path).strip("/")

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return self.server.intercept(self) or self.reply_file(self.name)

    do_HEAD = do_POST = do_GET


def generation(path):
    return str(zlib.crc32(path.read_bytes()))


def index_pages(request):
    """List folders as nginx does, without hidden files."""
    if (folder := request.server.root / request.name).is_dir():
        names = [quote(path.name) + "/" * path.is_dir() for path in folder.iterdir() if not path.name.startswith(".")]
        return request.reply(200, "".join(f'<a href="{name}">x</a>' for name in ["../", *names]).encode(), "text/html")
    return False


def gcs_api(request):
    """The calls of Google Cloud Storage's JSON API that a reader makes. Each folder of the root is a bucket."""
    bucket, name = re.search(r"storage/v1/b/([^/]+)(?:/o/?(.*))?", request.name).groups()
    root, query = request.server.root / bucket, parse_qs(urlsplit(request.path).query)

    def described(path):
        name, size = str(path.relative_to(root)), str(path.stat().st_size)
        return {"bucket": bucket, "name": name, "size": size, "generation": generation(path), "etag": "unlike HTTP's"}

    if query.get("alt") == ["media"]:
        return request.reply_file(f"{bucket}/{name}")
    if name:
        return request.reply_json(described(root / name)) if (root / name).is_file() else request.reply(404)
    prefix = query.get("prefix", [""])[0]
    inside = list((root / prefix).iterdir()) if (root / prefix).is_dir() else []
    folders = [f"{path.relative_to(root)}/" for path in inside if path.is_dir()]
    return request.reply_json({"items": [described(path) for path in inside if path.is_file()], "prefixes": folders})


def hub_api(request):
    """The calls of Hugging Face's API that a reader makes, for the one repository `owner/model`.

    `server.commits` gives each commit's folder in the root, with that of `main` last. Without it, the root is all.
    """
    commits = getattr(request.server, "commits", {"c" * 40: "."})
    found = re.fullmatch(r"(?:api/models/)?owner/model(?:/([\w-]+)/(\w+)/?(.*))?", request.name)
    if not found:
        return request.reply(404)
    call, revision, name = found.groups()
    commit = revision if revision in commits else list(commits)[-1]
    root = request.server.root / commits[commit]

    def described(path):
        kind, oid = ("file", generation(path)) if path.is_file() else ("directory", "0")
        return {"type": kind, "path": str(path.relative_to(root)), "size": path.stat().st_size, "oid": oid}

    if call == "resolve":
        return request.reply_file(f"{commits[commit]}/{name}")
    if call == "tree":
        return request.reply_json(list(map(described, Path(root, name).iterdir())))
    if call == "paths-info":
        return request.reply_json([described(root / name) for name in parse_qs(request.body.decode())["paths"]])
    return request.reply_json({"id": "owner/model", "sha": commit})
