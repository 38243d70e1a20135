"""Changing some of the reference's arguments."""

import shlex

import pytest

from refshard.errors import InputError
from refshard_sim.watch.compare.arguments import edited


@pytest.mark.parametrize(
    ("args", "to_set", "to_drop", "expected"),
    [
        ("--tp 2 --lr 1", ["--tp 1"], [], "--tp 1 --lr 1"),
        ("--tp=2 --tp-size 4", ["--tp 1"], [], "--tp=1 --tp-size 4"),
        ("--tp_size 2 --pp 2", ["--tp-size=1 pp=1"], [], "--tp_size 1 --pp 1"),
        ("--tp 2 config.yaml", ["--tp 1"], [], "--tp 1 config.yaml"),
        ("--mesh 2 2 --shift -1", ["--mesh 1 1", "--shift -1e-3"], [], "--mesh 1 1 --shift -1e-3"),
        ("--config a.yaml +model.tp=2 lr=1", ["model.tp=1", "--config b.yaml"], [], "--config b.yaml +model.tp=1 lr=1"),
        ("--set a=1 --set b=2", ["b=3"], [], "--set a=1 --set b=3"),
        ("--fsdp full_shard", ["--fsdp ''", "--name 'a b'"], [], "--fsdp '' --name 'a b'"),
        ("--lr 1 -- rest", ["--eager", "x=1"], [], "--lr 1 --eager x=1 -- rest"),
        ("--fsdp --tp 2 --pp=2 cp=2 --lr 1", [], ["--fsdp --tp", "--pp", "cp"], "--lr 1"),
        ("--plan tp.json data wrong", [], ["--plan tp.json", "wrong"], "data"),
        ("--set a=1 --set b=2", [], ["--set a=1"], "--set b=2"),
        ("--fsdp tp=2", ["tp=1"], [], "--fsdp tp=1"),
    ],
)
def test_changes(args, to_set, to_drop, expected):
    assert edited(shlex.split(args), to_set, to_drop) == shlex.split(expected)


@pytest.mark.parametrize(
    ("args", "to_set", "to_drop", "phrase"),
    [
        ("--tp 2 --tp=4", ["--tp 1"], [], "2 times"),
        ("--mesh 2 2", ["--mesh 1"], [], "how much of"),
        ("--model big data.txt", ["--model small"], [], "how much of"),
        ("--tp 2", ["--tp"], [], "Quote the flag with its new value"),
        ("4", ["1"], [], "positional"),
        ("--tp 2", ["'"], [], "Cannot read"),
        ("--tp 2", [""], [], "empty"),
        ("--tp 2", [], ["--pp"], "Cannot drop '--pp'"),
        ("--tp 2", [], ["--tp 4"], "Cannot drop"),
        ("--fsdp data.txt", [], ["--fsdp"], "--reference-drop '--fsdp data.txt'"),
    ],
)
def test_a_doubtful_change_is_refused(args, to_set, to_drop, phrase):
    with pytest.raises(InputError, match=phrase):
        edited(shlex.split(args), to_set, to_drop)
