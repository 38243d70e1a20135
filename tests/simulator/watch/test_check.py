"""`refshard check` on real ranks. The manual's example shrinks a failure among five axes."""

import shlex
from pathlib import Path

SETTINGS = Path(__file__).parents[2] / "data/settings/packed_documents_leak.toml"


def test_a_fault_that_one_rank_has_too_is_shrunk_to_its_setting_and_its_command_repeats_it(cli, tmp_path):
    reports = "--junit", tmp_path / "grid.xml", "--html", tmp_path / "grid.html"
    result = cli("check", SETTINGS, "--steps", 1, "--json", *reports)
    [failure] = result.json["failures"]
    assert (result.status, failure["choices"]) == (1, {"packing": 1})
    assert all("packing[1]" in path.read_text() for path in reports[1::2])
    repeated = cli("compare", "--json", *shlex.split(failure["command"])[2:])
    assert repeated.json["findings"] == failure["findings"]


def test_each_kind_of_choice_becomes_options_of_compare(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()
    Path("refshard.toml").write_text(
        'command = "torchrun --nproc-per-node 2 train.py --lr 1"\n[axes]\n'
        'a = ["--off", { nproc = 4, env = { ON = "a b" } }, { resume = { args = "--load", nproc = 1 } }]'
    )
    line = "torchrun --nproc-per-node 2 train.py --lr 1"
    assert [one["command"] for one in cli("check", "--list", "--json").json["combinations"]] == [
        "refshard compare --candidate-nproc 4 --candidate-env 'ON=a b' --reference-nproc 2 "
        f"--reference-args '--lr 1 --off' {line}",
        f"refshard compare --candidate-nproc 2 --resume --resume-args --load --resume-nproc 1 {line}",
    ]
