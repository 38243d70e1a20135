"""A file that changes while it is read is refused, on every store. Old and new bytes are never mixed."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from refshard.errors import UnavailableError
from refshard.layout import Mesh
from refshard.layout.patterns import PlacementRules
from refshard.storage import open_checkpoint
from refshard.storage.sources import read_ahead
from refshard.storage.tools.diff import diff
from refshard.storage.tools.export import export, export_folder
from refshard.storage.tools.reshard import reshard
from refshard.storage.tools.verify import verify
from tests.storage.samples import BASIC, WRITERS

VERSIONED = ["disk", "fsspec", "web", "web-dates", "s3", "s3-dates", "gs"]
CHANGED = "has changed or gone since the checkpoint was opened, which is no sign of damage"
LONG_AGO = 10**9


def weights(value):
    return save({f"w{number}": np.full(1024, value, np.float32) for number in range(3)})


def saved_long_ago(path, data):
    path.write_bytes(data)
    os.utime(path, (LONG_AGO, LONG_AGO))
    return path


def rewrite(path):
    with path.open("r+b") as file:
        file.write(weights(2))


def replace(path):
    path.with_name("next").write_bytes(weights(2))
    path.with_name("next").replace(path)


CHANGES = rewrite, replace, lambda path: os.truncate(path, 500), os.remove


@pytest.fixture(autouse=True)
def small_requests(monkeypatch):
    monkeypatch.setattr(read_ahead, "REQUEST_BYTES", 2048)
    monkeypatch.setattr(read_ahead, "BATCH_BYTES", 2048)
    monkeypatch.setattr(read_ahead, "BATCHES", 1)


@pytest.mark.parametrize("store", VERSIONED, indirect=True)
def test_a_read_after_any_change_is_refused(store):
    for number, change in enumerate(CHANGES):
        path = saved_long_ago(store.folder / "model.safetensors", weights(1))
        checkpoint = open_checkpoint(store.url + ("/model.safetensors" if number % 2 else ""))
        assert (checkpoint["w0"].read() == 1).all()
        change(path)
        with pytest.raises(UnavailableError, match=f"'model.safetensors' {CHANGED}"):
            checkpoint["w2"][:10]


@pytest.mark.parametrize("store", [*VERSIONED, "web-unversioned"], indirect=True)
def test_an_export_during_a_rewrite_writes_nothing(store, tmp_path):
    path = saved_long_ago(store.folder / "model.safetensors", weights(1))
    export(open_checkpoint(store.url), tmp_path / "calm.safetensors")
    assert all((tensor == 1).all() for tensor in load_file(tmp_path / "calm.safetensors").values())
    with pytest.raises(UnavailableError, match=CHANGED):
        export(open_checkpoint(store.url), tmp_path / "out.safetensors", lambda _: rewrite(path))
    assert os.listdir(tmp_path) == ["calm.safetensors"]


@pytest.mark.parametrize("store", ["disk", "web-dates"], indirect=True)
def test_a_rewrite_that_keeps_the_size_and_the_time(store, tmp_path):
    path = store.folder / "model.safetensors"
    path.write_bytes(weights(1))
    status = path.stat()

    def rewrite_unseen(_):
        rewrite(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    with pytest.raises(UnavailableError, match=CHANGED):
        export(open_checkpoint(store.url), tmp_path / "out.safetensors", rewrite_unseen)


TOOLS = {
    "export": lambda source, out, advance: export_folder(source, out, advance),
    "reshard": lambda source, out, advance: reshard(source, out, PlacementRules(Mesh(2), "R"), advance),
    "verify": lambda source, _, advance: verify(source, advance),
    "diff": lambda source, _, advance: diff(open_checkpoint(WRITERS / "accelerate"), source, None, advance),
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("store", ["disk", "web"], indirect=True)
def test_no_tool_gives_a_result_once_a_file_that_it_has_read_changes(store, tool, tmp_path):
    shutil.copytree(WRITERS / "accelerate", store.folder, dirs_exist_ok=True)
    with pytest.raises(UnavailableError, match=f".metadata' {CHANGED}"):
        TOOLS[tool](
            open_checkpoint(store.url),
            tmp_path / "out",
            lambda _: os.truncate(store.folder / "optimizer_0/.metadata", 9),
        )
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("store", ["disk", "web", "s3", "gs"], indirect=True)
def test_a_file_that_has_not_been_read_yet_is_pinned_too(store):
    """Each record of the newer save would pass its CRC."""
    shutil.copytree(BASIC, store.folder, dirs_exist_ok=True)
    checkpoint = open_checkpoint(store.url)
    shutil.copy(store.folder / "__0_0.distcp", store.folder / "__1_0.distcp")
    with pytest.raises(UnavailableError, match=f"'__1_0.distcp' {CHANGED}"):
        checkpoint["w.row"].read()


@pytest.mark.parametrize("store", ["web"], indirect=True)
def test_a_save_between_the_metadata_and_the_data_files(store, cli):
    shutil.copytree(BASIC, store.folder, dirs_exist_ok=True)
    store.fault = lambda asked: asked.name.endswith("__3_0.distcp") and os.truncate(store.folder / ".metadata", 9)
    result = cli("ckpt", "inspect", store.url)
    assert (result.status, result.stdout) == (2, "") and CHANGED in result.stderr


@pytest.mark.parametrize("store", ["hf"], indirect=True)
def test_the_hub_is_read_at_one_commit(store, tmp_path):
    for name, value in (("old", 1), ("new", 2)):
        (store.folder / name).mkdir()
        (store.folder / name / "model.safetensors").write_bytes(weights(value))
    folder = store.folder.relative_to(store.server.root)
    store.server.commits = commits = {"a" * 40: f"{folder}/old"}
    source = open_checkpoint("hf://owner/model")
    export(source, tmp_path / "out.safetensors", lambda _: commits.update({"b" * 40: f"{folder}/new"}))
    assert all((tensor == 1).all() for tensor in load_file(tmp_path / "out.safetensors").values())
    assert (open_checkpoint("hf://owner/model")["w0"].read() == 2).all()
    assert (open_checkpoint(f"hf://owner/model@{'a' * 40}/model.safetensors")["w0"].read() == 1).all()
