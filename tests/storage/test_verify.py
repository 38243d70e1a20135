"""Each kind of damage is a finding with its cause, and a read that meets it raises."""

import json
import os
import tracemalloc

import numpy as np
import pytest

from refshard.errors import UnavailableError
from refshard.storage import CheckpointError, Opaque, open_checkpoint
from refshard.storage.tools.verify import verify
from tests.storage.samples import (
    BASIC,
    INTACT,
    chunks_of,
    copy_of,
    edit_metadata,
    records_of,
    size,
    write_safetensors,
)


def findings_of(path):
    return verify(open_checkpoint(path)).findings


def tensor(fields):
    return fields["state_dict_metadata"]["w.row"].state


def set_chunk(**changes):
    return lambda fields: chunks_of(fields, "w.row")[1].state.update(changes)


def set_record(**changes):
    return lambda fields: records_of(fields, "w.row")[1].update(changes)


def set_dtype(name):
    def edit(fields):
        properties = tensor(fields)["properties"]
        properties.state = (Opaque(name), *properties.state[1:])

    return edit


def inflate(fields):
    tensor(fields).update(size=size(10**6, 10**6), chunks=chunks_of(fields, "w.row")[:1])
    chunks_of(fields, "w.row")[0].state["sizes"] = size(10**6, 10**6)


@pytest.mark.parametrize(
    ("edit", "kind", "words"),
    [
        (set_chunk(sizes=size(3, 7)), "overlap", "w.row[4:5, 0:7] in __1_0.distcp: it is in both"),
        (set_chunk(sizes=size(2, 5)), "gap", "w.row[2:4, 5:7] in .metadata"),
        (set_chunk(sizes=size(2, 8)), "bounds", "w.row[2:4, 0:8] in __1_0.distcp"),
        (set_chunk(sizes=size(-2, 7)), "bounds", "5x7"),
        (set_chunk(offsets=size(-1, 0)), "bounds", "w.row[-1:1, 0:7]"),
        (lambda f: chunks_of(f, "w.row").append(chunks_of(f, "w.row")[0]), "overlap", "w.row[0:2, 0:7]"),
        (lambda f: chunks_of(f, "w.row").clear(), "gap", "w.row[0:5, 0:7]"),
        (lambda f: f["storage_data"].pop(next(iter(f["storage_data"]))), "missing-record", "w.row[0:2, 0:7]"),
        (lambda f: tensor(f).update(size=size(10**8, 10**8)), "gap", "w.row["),
        (inflate, "shape", "the record's shape is 2x7, but the metadata says 1000000x1000000"),
        (set_record(length=2**50), "short-file", "__1_0.distcp"),
        (set_record(length=1500), "bad-record", "does not end as a zip"),
        (set_record(offset=1, length=1576), "bad-record", "does not start as a zip"),
        (set_record(relative_path="__0_0.distcp"), "shared-record", "another record too"),
        (set_record(relative_path="../outside.distcp"), "unsafe-path", "outside"),
        (set_record(relative_path="/absolute.distcp"), "unsafe-path", "outside"),
        (set_record(relative_path="a\0\x1b[2J"), "missing-file", r"a\x00\x1b[2J"),
        (set_record(relative_path=""), "missing-file", "not a regular file"),
        (set_record(transform_descriptors=["stream.zstd/2"]), "unsupported", "transforms ['stream.zstd/2']"),
        (set_record(transform_descriptors=["stream.zstd/1"]), "bad-record", "zstd stream is broken"),
        (set_dtype("torch.int32"), "dtype", "holds float32, but the metadata says int32"),
        (set_dtype("torch.qint8"), "unsupported", "'qint8'"),
    ],
)
def test_damaged_metadata(edit, kind, words, tmp_path):
    folder = edit_metadata(copy_of(BASIC, tmp_path), edit)
    (tmp_path / "outside.distcp").write_bytes((BASIC / "__1_0.distcp").read_bytes())
    tracemalloc.start()
    first = findings_of(folder)[0]
    with pytest.raises(CheckpointError) as raised:
        np.asarray(open_checkpoint(folder)["w.row"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (first.kind, first.key, raised.value.finding) == (kind, "w.row", first) and words in first.message
    assert peak < 2**22
    assert open_checkpoint(folder)["step"] == 500


def test_rewriting_the_metadata_is_no_damage(tmp_path):
    assert findings_of(edit_metadata(copy_of(BASIC, tmp_path), lambda fields: None)) == []


@pytest.mark.parametrize(
    ("edit", "kind", "words"),
    [
        (set_chunk(sizes=size(2)), "bad-metadata", "another number of dims"),
        (set_chunk(sizes=size(2**70, 1)), "bad-metadata", "2**56"),
        (set_record(offset=-1), "bad-metadata", "starts at -1"),
        (lambda f: tensor(f).update(size=size(2**40, 2**40)), "bad-metadata", "not a shape"),
        (lambda f: f.update(version="2.0.0"), "unsupported", "'2.0.0'"),
        (lambda f: f.update(storage_data=Opaque("cloud.Index", ())), "unsupported", "cloud.Index"),
    ],
)
def test_metadata_that_cannot_be_opened(edit, kind, words, tmp_path):
    with pytest.raises(CheckpointError) as raised:
        open_checkpoint(edit_metadata(copy_of(BASIC, tmp_path), edit))
    assert (raised.value.finding.kind, raised.value.finding.file) == (kind, ".metadata") and words in str(raised.value)


def test_unknown_classes_beside_the_chunks_do_no_harm(tmp_path):
    made = tmp_path / "made"
    edit = lambda fields: fields.update(planner_data=Opaque("os.mkdir", (str(made),)))  # noqa: E731
    assert findings_of(edit_metadata(copy_of(BASIC, tmp_path), edit)) == [] and not made.exists()


@pytest.mark.parametrize("kind", ["unsafe-path", "missing-file"])
def test_links_out_and_pipes_are_not_opened(kind, tmp_path):
    path = copy_of(BASIC, tmp_path) / "__1_0.distcp"
    moved = path.rename(tmp_path / "moved")
    path.symlink_to(moved) if kind == "unsafe-path" else os.mkfifo(path)
    assert {(finding.kind, finding.file) for finding in findings_of(path.parent)} == {(kind, path.name)}


def test_a_file_that_goes_after_the_checkpoint_is_opened(tmp_path):
    checkpoint = open_checkpoint(copy_of(BASIC, tmp_path))
    assert verify(checkpoint).findings == []
    (tmp_path / BASIC.name / "__0_0.distcp").unlink()
    with pytest.raises(UnavailableError, match="has changed or gone"):
        verify(checkpoint)


def test_a_tensor_cut_along_very_many_dims_is_refused_at_once(tmp_path):
    def cut(fields):
        tensor(fields).update(size=size(*[3] * 32), chunks=chunks_of(fields, "w.row")[:1])
        chunks_of(fields, "w.row")[0].state.update(offsets=size(*[1] * 32), sizes=size(*[1] * 32))

    assert "more than 8 dims" in findings_of(edit_metadata(copy_of(BASIC, tmp_path), cut))[0].message


def test_a_changed_plain_value(tmp_path):
    path = copy_of(BASIC, tmp_path) / "__3_0.distcp"
    path.write_bytes(path.read_bytes().replace(b"M\xf4\x01.", b"M\xf5\x01."))
    assert [(finding.kind, finding.key) for finding in findings_of(path.parent)] == [("crc", "step")]


def test_a_lost_rank_of_per_rank_metadata(tmp_path):
    folder = copy_of(INTACT / "dev-no-collectives", tmp_path)
    (folder / "__1.metadata").unlink()
    findings = findings_of(folder)
    assert (findings[0].kind, findings[0].file) == ("missing-metadata", "__1.metadata")
    assert ("gap", "w.row", "[2:4, 0:7]") in [(finding.kind, finding.key, finding.region) for finding in findings]


def test_ranks_that_disagree(tmp_path):
    folder = copy_of(INTACT / "dev-no-collectives", tmp_path)
    edit_metadata(folder, lambda fields: tensor(fields).update(size=size(6, 7)), "__2.metadata")

    def swap_values(fields):
        [step], [run] = records_of(fields, "step"), records_of(fields, "run")
        step["offset"], run["offset"] = run["offset"], step["offset"]

    result = verify(open_checkpoint(edit_metadata(folder, swap_values, "__3.metadata")))
    assert [(finding.kind, finding.key, finding.file) for finding in result.findings] == [
        ("conflict", "w.row", "__2.metadata")
    ]
    assert any(note.startswith("step differs between ranks") for note in result.notes)


def entry(start, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": shape or [end - start], "data_offsets": [start, end]}


def test_copies_that_differ(tmp_path):
    for name, data in (("a", b"xy"), ("b", b"xy"), ("c", b"xz")):
        write_safetensors(tmp_path / f"{name}.safetensors", {"w": entry(0, 2)}, data)
    assert [(finding.kind, finding.file) for finding in findings_of(tmp_path)] == [("replica", "c.safetensors")]


@pytest.mark.parametrize(
    ("header", "data", "kind"),
    [
        ({"w": entry(0, 4)}, b"abc", "short-file"),
        ({"w": entry(0, 2**50)}, b"abc", "short-file"),
        ({"w": entry(0, 2)}, b"abc", "extra-bytes"),
        ({"w": entry(0, 2), "v": entry(1, 3)}, b"abc", "shared-record"),
        ({"w": entry(0, 2, [3])}, b"ab", "bad-metadata"),
        ({"w": entry(0, 2, dtype="F6_E2M3")}, b"ab", "unsupported"),
        ({"w": None}, b"", "bad-metadata"),
        ([], b"", "bad-metadata"),
    ],
)
def test_damaged_safetensors(header, data, kind, tmp_path, cli):
    result = cli("ckpt", "verify", write_safetensors(tmp_path / "model.safetensors", header, data), "--json")
    assert result.json["findings"][0]["kind"] == kind and result.status == (2 if kind == "unsupported" else 1)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_lost_file_of_a_consolidated_folder(has_index, tmp_path):
    folder = copy_of(INTACT / "dev-hf-consolidated", tmp_path)
    lost = "model-00002-of-00002.safetensors"
    for name in [lost] + ["model.safetensors.index.json"] * (not has_index):
        (folder / name).unlink()
    keys = {"w.col", "w.twice", "w.plain"} if has_index else {None}
    assert {(found.kind, found.key, found.file) for found in findings_of(folder)} == {
        ("missing-file", key, lost) for key in keys
    }
    assert open_checkpoint(folder)["w.row"].read().shape == (5, 7)


def test_an_index_decides_between_copies_and_stays_inside_the_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    write_safetensors(folder / "a.safetensors", {"v": entry(0, 1), "w": entry(1, 2)}, b"\1\2")
    write_safetensors(folder / "b.safetensors", {"w": entry(0, 1)}, b"\3")
    write_safetensors(tmp_path / "c.safetensors", {"x": entry(0, 1)}, b"\4")
    files = {"v": "a.safetensors", "w": "b.safetensors", "x": "../c.safetensors", "y": "b.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert open_checkpoint(folder)["w"].read().tolist() == [3]
    assert [(found.kind, found.key) for found in findings_of(folder)] == [("unsafe-path", "x"), ("missing-record", "y")]


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        open_checkpoint(tmp_path)
