"""Nothing leaves the machine. Every server here is a mock on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from refshard.errors import UnavailableError
from refshard_sim.views import outgoing

S3 = "dict(endpoint_url=URL, aws_access_key_id='a', aws_secret_access_key='b', region_name='us-east-1')"


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            server.requests.append(f"{self.command} {self.path}")
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else b"[]")

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        variables = {"NO_PROXY": "*", "no_proxy": "*", "AWS_EC2_METADATA_DISABLED": "true", "HF_ENDPOINT": server.url}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


UPLOADS = {
    "botocore": "import botocore.session as s; "
    f"s.get_session().create_client('s3', **{S3}).put_object(Bucket='bucket', Key='last.pt', Body=b'x')",
    "s3fs": "import fsspec\n"
    "with fsspec.open('s3://bucket/last.pt', 'wb', key='a', secret='b', endpoint_url=URL) as file: file.write(b'x')",
    "gcs": "import requests; requests.post(URL + '/upload/storage/v1/b/bucket/o/last.pt', b'x')",
    "hub": "import huggingface_hub as hub; "
    "hub.HfApi(URL, token='t').upload_file(path_or_fileobj=b'x', path_in_repo='w', repo_id='bucket/last.pt')",
    "not over HTTP": "import fsspec\nclass Remote(fsspec.AbstractFileSystem): protocol = 'sftp'\n"
    "Remote().open('user:secret@127.0.0.1/bucket/last.pt', 'wb')",
    "signed": "from urllib.request import *; urlopen(Request(URL + '/bucket/last.pt?sig=secret', method='DELETE'))",
    "child": "import subprocess, sys; subprocess.run([sys.executable, '-c', "
    'f\'from urllib.request import *; urlopen("{URL}/bucket/last.pt?uploads", b"")\'])',
    "tool": "import os; os.system('PATH=/nowhere; s5cmd cp last.pt s3://bucket/last.pt')",
}


@pytest.mark.parametrize("upload", UPLOADS)
def test_an_upload_stops_the_run_though_the_script_would_catch_it(disk, server, upload):
    with pytest.raises(UnavailableError, match=r"bucket/(o/)?last\.pt") as error:
        disk.run(f"URL = {server.url!r}\ntry: exec({UPLOADS[upload]!r})\nexcept BaseException: pass")
    assert "secret" not in str(error.value)
    assert not [request for request in server.requests if not request.startswith(("GET", "HEAD"))]


def test_reads_work(disk, server):
    disk.run(
        f"""
        import fsspec, huggingface_hub, requests
        URL = {server.url!r}
        assert fsspec.filesystem("s3", key="a", secret="b", endpoint_url=URL).cat_file("bucket/data") == b"[]"
        assert huggingface_hub.HfApi(URL).get_paths_info("org/model", ["config.json"]) == []
        assert requests.post(URL + "/v1/completions", b"score this").json() == []
        """
    )


@pytest.mark.parametrize(
    ("command", "is_refused"),
    [
        ("aws s3 cp out s3://b/out --recursive", True),
        ("tar c out | /usr/bin/gsutil -m cp - gs://b/out.tar 2>&1", True),
        ("rclone sync out remote:out && echo done", True),
        ("gcloud storage rm gs://b/old", True),
        ("aws s3 cp s3://b/data data", False),
        ("aws s3 cp s3://b/data --recursive data --endpoint-url http://127.0.0.1:1", False),
        ("aws s3 cp --quiet s3://b/data - | tar x", False),
        ("rclone copy remote:data data; rm data/old", False),
        ("aws s3 ls s3://b", False),
    ],
)
def test_a_stores_tool_may_only_download(command, is_refused, monkeypatch):
    stops = []
    monkeypatch.setattr(outgoing, "_stop", lambda *reason: stops.append(reason))
    outgoing._check_command(command)
    assert bool(stops) == is_refused


def test_trackers_are_off_whatever_the_environment_or_the_script_says(disk, server, monkeypatch):
    for name in ("WANDB_MODE", "SWANLAB_MODE", "NEPTUNE_MODE", "MLFLOW_TRACKING_URI", "TRACKIO_SERVER_URL"):
        monkeypatch.setenv(name, server.url)
    disk.write({"wandb.py": "def init(mode): return mode", "sitecustomize.py": "print('own')"})
    disk.write({"mlflow.py": "set_tracking_uri = print"})
    monkeypatch.setenv("PYTHONPATH", str(disk.work))
    printed = disk.run(
        f"""
        import mlflow, os, subprocess, sys, wandb
        mlflow.set_tracking_uri({server.url!r})
        mlflow.set_tracking_uri("local")
        assert not [name for name, value in os.environ.items() if value == {server.url!r} and name != "HF_ENDPOINT"]
        print(wandb.init(mode="online"), flush=True)
        subprocess.run([sys.executable, "-c", "import os; print(os.environ['WANDB_MODE'])"])
        """
    )
    assert printed.split() == ["local", "disabled", "own", "disabled"]
