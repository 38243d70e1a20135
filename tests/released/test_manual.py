"""A program that follows the release's manual keeps working: later commits add to its record, and never take away."""

import json

import pytest

import refshard
from refshard.cli.scripts import compare as compare_command
from refshard.cli.scripts import record as record_command
from tests.pages import ROOT
from tests.released import record, stored
from tests.released.surface import (
    describe_commands,
    describe_path,
    describe_samples,
    keys_of,
    lost,
    reachable_as_attributes,
    run_for_json,
)

(RECORD,) = (ROOT / record.RECORDS).glob("*/manual.json")
RELEASED = json.loads(RECORD.read_text())
BREAKS = {
    "refshard_sim.testing.assert_trains_alike parameters: same_data no longer defaults to False": "same_data=False"
}
"""What users gain from losing, with words of its upgrade step."""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """A working directory to write in, from which the recorded commands find their inputs."""
    for folder in ("examples", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)


def lost_names():
    losses = lost(RELEASED["paths"], {path: describe_path(path) for path in RELEASED["paths"]})
    changelog = (ROOT / "notes/changelog.md").read_text()
    return [loss for loss in losses if not (loss in BREAKS and BREAKS[loss] in changelog)]


def lost_members():
    return lost(RELEASED["members"], describe_samples("\n".join(RELEASED["samples"]), RELEASED["members"]))


def lost_flags():
    current = describe_commands()
    return lost(RELEASED["flags"], current) + [
        f"{command} {flag} is new, and required"
        for command, flags in RELEASED["flags"].items()
        for flag, traits in current.get(command, {}).items()
        if flag not in flags and "optional" not in traits
    ]


def lost_keys(command):
    return lost(RELEASED["json_keys"][command], keys_of(run_for_json(command)[1]), command.split()[0])


# This comes first, since the Hypothesis in `conform` reads the source of every module that is loaded by then.
@pytest.mark.parametrize("command", RELEASED["json_keys"])
def test_json_keys(command):
    assert lost_keys(command) == []


def test_names_and_their_arguments():
    assert lost_names() == []


def test_names_work_as_attributes_without_being_imported():
    assert reachable_as_attributes(RELEASED["attributes"]) == RELEASED["attributes"]


def test_members_and_their_arguments():
    assert lost_members() == []


def test_flags():
    assert lost_flags() == []


def test_keys_that_record_writes():
    assert lost(RELEASED["record_keys"], keys_of(stored.written_by_record()), "a step") == []


def test_removing_a_name_fails(monkeypatch):
    monkeypatch.delattr(refshard.ops, "as_list")
    assert lost_names() == ["refshard.ops.as_list is gone"]


def test_removing_a_name_that_the_manual_does_not_show_is_free(monkeypatch):
    monkeypatch.delattr(refshard.checkpoint, "MemoryCheckpoint")
    assert lost_names() == []


def test_removing_a_member_fails(monkeypatch):
    monkeypatch.delattr(refshard.Mesh, "submesh")
    assert lost_members() == ["mesh submesh is gone"]


@pytest.mark.parametrize(
    ("replacement", "losses"),
    [
        (lambda src, dst, *, torch="2.13": 0, []),
        (lambda src, dst=1, more=2, torch="2.13": 0, []),
        (lambda src, dst: 0, ["torch is gone"]),
        (lambda src, dst, *, torch="2.7": 0, ["torch no longer defaults to '2.13'"]),
        (lambda src, dst, *, torch: 0, ["torch has lost its default"]),
        (lambda dst, src, *, torch="2.13": 0, ["src has moved", "dst has moved"]),
        (lambda src, *, dst, torch="2.13": 0, ["dst has moved"]),
        (lambda src, dst, more, *, torch="2.13": 0, ["more is new, and has no default"]),
    ],
)
def test_the_arguments_that_the_manual_shows_may_only_grow(monkeypatch, replacement, losses):
    monkeypatch.setattr(refshard, "redistribute_cost", replacement)
    assert lost_names() == [f"refshard.redistribute_cost parameters: {loss}" for loss in losses]


def test_removing_a_flag_or_requiring_a_new_one_fails(monkeypatch):
    def command(script: str, more: str, most: str, steps: int = 1):
        pass

    monkeypatch.setattr(record_command, "command", command)
    losses = lost_flags()
    assert "refshard record --jitter is gone" in losses and "refshard record argument 3 is new, and required" in losses
    assert not any("--steps" in loss for loss in losses)


def test_removing_a_json_key_fails(monkeypatch):
    def print_without_cause(document):
        for finding in document["findings"]:
            del finding["cause"]
        print(json.dumps(document))

    monkeypatch.setattr(compare_command, "print_json", print_without_cause)
    (command,) = (command for command in RELEASED["json_keys"] if command.endswith("missing-all-reduce"))
    assert lost_keys(command) == ["compare lacks findings[].cause"]


def test_a_record_is_never_overwritten(tmp_path):
    with pytest.raises(SystemExit, match="never overwritten"):
        record.record(tmp_path, RECORD.parent.name)
