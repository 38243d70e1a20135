"""Where a folder has several sets of weights, the one that transformers loads is the one that is read."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from refshard.storage import open_checkpoint
from tests.storage.samples import BASIC, WRITERS
from tests.storage.servers import index_pages


def write_set(folder, name):
    """One set of weights under `name`. Returns its data file."""
    data = name
    if name.endswith(".index.json"):
        stem, suffix = name.split(".")[:2]
        data = f"{stem}-00001-of-00001.{suffix}"
        key = "w" if suffix == "safetensors" else "model.rows"
        (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": {key: data}}))
    if data.endswith(".bin"):
        shutil.copy(WRITERS / "torch-save.pt", folder / data)
    else:
        save_file({"w": np.ones(64)}, folder / data)
    if name == "named.safetensors":
        (folder / "config.json").write_text(json.dumps({"transformers_weights": name}))
    return folder / data


def truncate(path):
    os.truncate(path, path.stat().st_size - 30)


@pytest.mark.parametrize("store", ["disk", "web"], indirect=True)
@pytest.mark.parametrize(
    ("loaded", "other"),
    [
        ("model.safetensors", "model.safetensors.index.json"),
        ("model.safetensors", "other.safetensors.index.json"),
        ("model.safetensors", "model-00001-of-00001.safetensors"),
        ("model.safetensors", "shard-00001-model-00001-of-00001.safetensors"),
        ("model.safetensors", "pytorch_model.bin"),
        ("model.safetensors.index.json", "pytorch_model.bin"),
        ("pytorch_model.bin", "pytorch_model.bin.index.json"),
        ("pytorch_model.bin", "adapter-00001-of-00001.safetensors"),
        ("named.safetensors", "model.safetensors"),
    ],
)
def test_the_set_that_is_loaded_is_read_and_the_other_is_named(store, loaded, other, cli, tmp_path):
    data, stale = write_set(store.folder, loaded), write_set(store.folder, other)
    store.fault = index_pages
    truncate(stale)
    assert open_checkpoint(store.url).files == [data.name]
    for command in (["verify"], ["export", tmp_path / "out.safetensors"]):
        result = cli("ckpt", command[0], store.url, *command[1:])
        assert (
            result.status == 0 and f"Read {loaded}, which is what transformers loads, and not {other}" in result.stdout
        )
    assert cli("ckpt", "verify", f"{store.url}/{other}").status == 1
    truncate(data)
    result = cli("ckpt", "verify", store.url, "--json")
    assert result.status == 1 and {finding["file"] for finding in result.json["findings"]} == {data.name}


def test_an_index_of_the_one_file_still_shows_a_lost_key(cli, tmp_path):
    write_set(tmp_path, "model.safetensors")
    index = {"weight_map": dict.fromkeys(["w", "lost"], "model.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    result = cli("ckpt", "verify", tmp_path, "--json").json
    assert ([finding["key"] for finding in result["findings"]], result["notes"]) == (["lost"], [])


@pytest.mark.parametrize("sample", [BASIC, WRITERS / "accelerate"])
@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"])
def test_weights_beside_a_training_checkpoint_are_verified_too(sample, name, cli, tmp_path):
    data = write_set(shutil.copytree(sample, tmp_path, dirs_exist_ok=True), name)
    assert cli("ckpt", "verify", tmp_path).status == 0
    truncate(data)
    result = cli("ckpt", "verify", tmp_path, "--json")
    assert result.status == 1 and {finding["file"] for finding in result.json["findings"]} == {data.name}
