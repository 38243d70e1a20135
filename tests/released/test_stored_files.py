"""What users stored with any release opens, whole, and gives the answer that it gave then."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tests.pages import ROOT
from tests.released.record import RECORDS
from tests.released.stored import answer_to

ANSWERS = {path.parent.name: json.loads(path.read_text()) for path in sorted((ROOT / RECORDS).glob("*/answers.json"))}


def as_released(current, released):
    """`current` without the keys that the record leaves out."""
    if isinstance(current, dict) and isinstance(released, dict):
        return {key: as_released(current[key], released[key]) for key in released.keys() & current.keys()}
    if isinstance(current, list) and isinstance(released, list) and len(current) == len(released):
        return list(map(as_released, current, released))
    return pytest.approx(current) if isinstance(current, float) else current


@pytest.mark.parametrize(("release", "question"), [(name, question) for name in ANSWERS for question in ANSWERS[name]])
def test_the_same_answer(release, question, monkeypatch):
    monkeypatch.chdir(ROOT / RECORDS / release)
    released = ANSWERS[release][question]
    assert as_released(answer_to(question), released) == released


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """A working directory with the files of 0.2.0, to alter. An answer must then change, or a part went unread."""
    shutil.copytree(ROOT / RECORDS / "0.2.0", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("candidate", ["ddp", "fsdp2", "fused"])
def test_a_training_record_is_read_to_the_last_step_of_its_last_rank(copy, candidate):
    rank = copy / candidate / "rank-00001"
    weight = json.loads((rank / "step-0003.json").read_text())["values"]["qkv.weight"]
    file = rank / f"step-{weight['step']:04}-{weight['file']:04}.safetensors"
    tensors = load_file(file)
    save_file(tensors | {weight["key"]: tensors[weight["key"]] * 2}, file)
    answer = answer_to(f"compare --json one-rank {candidate}")
    assert answer["exit_status"] == 1 and answer["first_finding"][0]["name"] == "qkv.weight"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [('"sections": [4, 2, 2]', '"sections": [2, 2, 4]'), ('"stride": 2', '"stride": 1'), ('"head"', '"mix"')],
)
def test_each_kind_of_hint_is_heeded(copy, cli, right, wrong):
    hints = json.dumps(json.loads((copy / "hints.json").read_text()))
    (copy / "hints.json").write_text(hints.replace(right, wrong))
    assert cli("compare", "one-rank", "fused", "--hints", "hints.json").status != 0
