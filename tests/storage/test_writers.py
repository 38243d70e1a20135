"""What each framework's own writer saved is read bit for bit, and damage to it is named."""

import itertools
import json
import math
import shutil

import numpy as np
import pytest
import zstandard

from refshard.dtypes import same_bits
from refshard.storage import CheckpointError, open_checkpoint
from refshard.storage.flattened import range_as_boxes
from refshard.storage.records import payload
from refshard.storage.records.unpickle import PLAIN_CLASSES, Opaque, Unpickler
from refshard.storage.tools.verify import verify
from tests.storage.samples import (
    WRITERS,
    WRITTEN,
    chunks_of,
    copy_of,
    edit_metadata,
    records_of,
    safetensors_bytes,
)

FLATTENED = "optimizer.state.exp_avg.decoder.layers.mlp.linear_fc2.weight"


def findings(cli, path):
    result = cli("ckpt", "verify", path, "--json")
    assert result.status == bool(result.json["findings"])
    return [(finding["kind"], finding["key"], finding["file"]) for finding in result.json["findings"]]


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 4
    path.write_bytes(data)


def largest_record(path):
    """The key, file, start and length of the sample's largest chunk, of a tensor that is sharded if any is."""
    checkpoint = open_checkpoint(path)
    key, tensor = max(checkpoint.tensors.items(), key=lambda item: (len(item[1].records) > 1, item[1].nbytes))
    record = tensor.records[0]
    return key, checkpoint.store.name_of(record), checkpoint.store.starts[record], checkpoint.store.lengths[record]


@pytest.mark.parametrize("name", WRITTEN)
def test_inspect_verify_and_export(name, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(payload, "BLOCK_BYTES", 100)
    expected = safetensors_bytes(WRITERS / f"{name}.expected.safetensors")
    summary = cli("ckpt", "inspect", WRITERS / name, "--json").json
    assert {row["key"]: tuple(row["shape"]) for row in summary["tensors"]} == {k: v[0] for k, v in expected.items()}
    assert (summary["findings"], summary["unreadable_records"], findings(cli, WRITERS / name)) == ([], 0, [])
    assert cli("ckpt", "export", WRITERS / name, tmp_path / "out.safetensors").status == 0
    assert safetensors_bytes(tmp_path / "out.safetensors") == expected
    checkpoint, values = open_checkpoint(WRITERS / name), json.loads((WRITERS / f"{name}.json").read_text())
    assert {key: repr(checkpoint[key]) for key in values} == values


@pytest.mark.parametrize("name", WRITTEN)
def test_a_resharded_copy_is_sound_and_the_same(name, cli, tmp_path):
    result = cli("ckpt", "reshard", WRITERS / name, tmp_path / "new", "--mesh", "3", "--placements", "S(0)", "--json")
    assert findings(cli, tmp_path / "new") == []
    differences = cli("ckpt", "diff", WRITERS / name, tmp_path / "new", "--json").json["differences"]
    assert [found["key"] for found in differences] == result.json["left_out"]
    assert all(key.endswith("numpy_random_seed") for key in result.json["left_out"])
    if name.startswith(("lightning", "megatron")):
        assert open_checkpoint(tmp_path / "new").framework == open_checkpoint(WRITERS / name).framework


@pytest.mark.parametrize("name", WRITTEN)
def test_a_short_file(name, cli, tmp_path):
    path, (key, file, start, length) = copy_of(WRITERS / name, tmp_path), largest_record(WRITERS / name)
    damaged = path / file if path.is_dir() else path
    damaged.write_bytes(damaged.read_bytes()[: start + length - 1])
    assert {("short-file", key, file), ("bad-record", None, file)} & {*findings(cli, path)}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_flipped_bit(name, cli, tmp_path):
    path, (key, file, start, length) = copy_of(WRITERS / name, tmp_path), largest_record(WRITERS / name)
    damaged, elements = path / file if path.is_dir() else path, first_chunk_bytes(WRITERS / name, key)
    flip(damaged, start + length // 2 if name == "zstd" else damaged.read_bytes().index(elements, start))
    if name == "dcp-safetensors":  # It has no checksum.
        assert "cannot be seen" in cli("ckpt", "verify", path).stdout and findings(cli, path) == []
    else:
        assert findings(cli, path) in ([("crc", key, file)], [("bad-record" if name == "zstd" else "crc", key, file)])
    assert cli("ckpt", "diff", path, WRITERS / name).status == 1


def first_chunk_bytes(path, key):
    with open_checkpoint(path)[key].open_chunk(0) as chunk:
        return chunk.read().tobytes()


@pytest.mark.parametrize("name", sorted({*WRITTEN} - {"torch-save.pt", "accelerate-unsharded"}))
def test_a_dropped_chunk(name, cli, tmp_path):
    path, key = copy_of(WRITERS / name, tmp_path), largest_record(WRITERS / name)[0]
    metadata = path / open_checkpoint(path)[key].source
    edit_metadata(metadata.parent, lambda fields: chunks_of(fields, key).pop(0), metadata.name)
    assert [found[:2] for found in findings(cli, path)] == [("gap", key)]


@pytest.mark.parametrize(
    ("name", "file"),
    [("megatron-0.13", "common.pt"), ("lightning", "meta.pt"), ("accelerate", "scheduler.bin")],
)
def test_a_damaged_side_file_costs_only_itself(name, file, cli, tmp_path):
    path = copy_of(WRITERS / name, tmp_path)
    flip(path / file, 80)
    assert findings(cli, path) == [("crc", None, file)]
    assert cli("ckpt", "export", path, tmp_path / "all.safetensors").status == 2
    assert cli("ckpt", "export", path, tmp_path / "some.safetensors", "--key", "*weight").status == 0


@pytest.mark.parametrize(
    ("name", "file", "kind"),
    [
        ("megatron-0.16", "common.pt", "missing-file"),
        ("megatron-0.16", "metadata.json", "missing-metadata"),
        ("megatron-0.16", ".metadata", "missing-metadata"),
        ("accelerate", "optimizer_0/.metadata", "missing-metadata"),
        ("accelerate", "pytorch_model_fsdp_0/__1_0.distcp", "missing-file"),
        ("dcp-safetensors", "__1_0.distcp", "missing-file"),
    ],
)
def test_a_lost_file(name, file, kind, cli, tmp_path):
    (copy_of(WRITERS / name, tmp_path) / file).unlink()
    assert {(found[0], found[2]) for found in findings(cli, tmp_path / name)} == {(kind, file)}


def test_megatrons_common_state_and_sharded_objects(cli, tmp_path):
    checkpoint = open_checkpoint(WRITERS / "megatron-0.13")
    assert (checkpoint.framework, checkpoint["iteration"]) == ("Megatron-Core", 7)
    assert isinstance(checkpoint["args"], Opaque) and checkpoint["args"].state == {"hidden_size": 8}
    lost, path = "rng_state/shard_0.1_1.2", copy_of(WRITERS / "megatron-0.13", tmp_path)
    edit_metadata(path, lambda fields: fields["state_dict_metadata"].pop(lost))
    assert findings(cli, path) == [("gap", lost, ".metadata")]


def test_a_flattened_tensor_has_its_true_shape_and_slices(cli, tmp_path):
    for key, tensor in open_checkpoint(WRITERS / "megatron-0.13").tensors.items():
        whole = tensor.read()
        for index in (-1, slice(1, None, 3), (..., slice(2, 5))) if tensor.ndim else ():
            assert same_bits(tensor[index], whole[index]), key
    tensor = open_checkpoint(WRITERS / "megatron-0.13")[FLATTENED]
    assert (tensor.shape, tensor.stored.shape) == ((1, 8, 22), (1, 1, 2, 88))
    assert cli("ckpt", "plan-load", WRITERS / "megatron-0.13", "--mesh", "2", "--placements", "R").status == 0
    path, wrong = copy_of(WRITERS / "megatron-0.13", tmp_path), {"nd_reformulated_orig_global_shape": (1, 8, 24)}
    edit_metadata(path, lambda fields: fields["mcore_data"].update({FLATTENED: wrong}))
    assert findings(cli, path) == [("bad-metadata", FLATTENED, ".metadata")]


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 2), (1, 4, 1)])
def test_a_range_as_boxes(shape):
    positions = np.arange(math.prod(shape)).reshape(shape)
    for start, stop in itertools.combinations_with_replacement(range(positions.size + 1), 2):
        boxes = [positions[payload.box(*box)].ravel().tolist() for box in range_as_boxes(start, stop, shape)]
        assert list(itertools.chain(*boxes)) == list(range(start, stop))


@pytest.mark.parametrize(("key", "kind"), [("model.rows", "bad-record"), ("step", "unsupported")])
def test_decompression_stops_at_the_size_in_the_metadata(key, kind, tmp_path):
    path, compressor = copy_of(WRITERS / "zstd", tmp_path), zstandard.ZstdCompressor()
    endless = compressor.compress(bytes(2**24)) * 600
    (path / "endless").write_bytes(endless)
    edit_metadata(path, lambda f: records_of(f, key)[0].update(relative_path="endless", offset=0, length=len(endless)))
    [finding] = verify(open_checkpoint(path)).findings
    assert (finding.kind, finding.key) == (kind, key) and "unpacks to more than 64." in finding.message


def test_what_differs_by_rank_is_noted_and_compared(cli, tmp_path):
    notes = " ".join(verify(open_checkpoint(WRITERS / "per-rank")).notes)
    assert "generator differs between ranks" in notes and "seen@rankN" in notes
    path = copy_of(WRITERS / "per-rank", tmp_path)
    shutil.copy(path / "__0_0.distcp", path / "copy")
    first = []
    edit_metadata(path, lambda fields: first.extend(records_of(fields, "generator")), "__0.metadata")
    edit_metadata(path, lambda f: records_of(f, "generator")[0].update(first[0], relative_path="copy"), "__1.metadata")
    [difference] = cli("ckpt", "diff", WRITERS / "per-rank", path, "--json").json["differences"]
    assert difference["key"] == "generator" and "__1_0.distcp" in difference["message"]


def test_a_sharded_checkpoint_is_held_to_the_torch_save_original(cli):
    for name in ("zstd", "dcp-safetensors"):
        assert cli("ckpt", "diff", WRITERS / name, WRITERS / "torch-save.pt", "--json").json["equal_keys"] == 6


def test_nothing_is_passed_over_without_a_word(cli, tmp_path):
    path = copy_of(WRITERS / "torchtitan", tmp_path)
    shutil.copy(WRITERS / "torch-save.pt", path / "extra.pt")
    assert "Not read, as no part of this format: extra.pt" in cli("ckpt", "verify", path).stdout
    (tmp_path / "zarr").mkdir()
    (tmp_path / "zarr/metadata.json").write_text('{"sharded_backend": "zarr"}')
    with pytest.raises(CheckpointError, match="'zarr', and we read only torch_dist"):
        open_checkpoint(tmp_path / "zarr")


def metadata_fields(folder):
    return Unpickler((folder / ".metadata").read_bytes(), PLAIN_CLASSES).load().state


def test_a_resharded_megatron_checkpoint_keeps_what_megatron_loads_by(cli, tmp_path):
    """For a flattened tensor it looks up the true shape in mcore_data, and reads ranges of the stored shape."""
    source = WRITERS / "megatron-0.13"
    assert cli("ckpt", "reshard", source, tmp_path / "new", "--mesh", "3", "--placements", "S(1)").status == 0
    old, new = metadata_fields(source), metadata_fields(tmp_path / "new")
    assert new["mcore_data"] == old["mcore_data"] and new["mcore_data"][FLATTENED]
    assert "all_local_plans" in old and "all_local_plans" not in new
    copy = open_checkpoint(tmp_path / "new")
    for key, tensor in open_checkpoint(source).tensors.items():
        assert same_bits(copy[key].stored.read(), tensor.stored.read()), key
    assert len({file for tensor in copy.tensors.values() if tensor.stored is not tensor for file in tensor.files}) == 3


def test_a_part_of_a_megatron_checkpoint_is_for_torch_alone(cli, tmp_path):
    options = "--mesh", "2", "--placements", "S(1)", "--key", FLATTENED
    result = cli("ckpt", "reshard", WRITERS / "megatron-0.13", tmp_path / "new", *options)
    assert "not for Megatron-Core" in result.stdout and "mcore_data" not in metadata_fields(tmp_path / "new")
    assert open_checkpoint(tmp_path / "new")[FLATTENED].stored.shape == (1, 8, 22)


def test_a_planners_own_fields_are_carried_or_named(cli, tmp_path):
    path, own = copy_of(WRITERS / "megatron-0.16", tmp_path), {"rate": 0.5, "steps": [(1, None), True]}
    edit_metadata(path, lambda fields: fields.update(own=own, planner=Opaque("their.Planner", (), {})))
    result = cli("ckpt", "reshard", path, tmp_path / "new", "--mesh", "2", "--placements", "R")
    assert metadata_fields(tmp_path / "new")["own"] == own and "save them anew: 'planner'." in result.stdout
    edit_metadata(path, lambda fields: fields.update(mcore_data={"w": Opaque("megatron.Shape", (), {})}))
    result = cli("ckpt", "reshard", path, tmp_path / "refused", "--mesh", "2", "--placements", "R")
    assert result.status == 2 and "mcore_data" in result.stderr and not (tmp_path / "refused").exists()
