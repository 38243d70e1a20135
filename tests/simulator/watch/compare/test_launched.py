"""Scripts that come with their launch line, or start their own ranks."""

import textwrap
from pathlib import Path

import pytest

from refshard_sim.ranks.launchers.lightning import other_count

TRAINING = """\
import os, subprocess, sys
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

def train(rank, world, seed, scale=1):
    dist.init_process_group("gloo", init_method="tcp://127.0.0.1:1", rank=rank, world_size=world)
    torch.manual_seed(seed)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randn(2, 8, 4, generator=torch.Generator().manual_seed(0)):
        model(batch.chunk(world)[rank]).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= scale
        optimizer.step()
        optimizer.zero_grad()

if __name__ == "__main__":
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda body: Path("train.py").write_text(TRAINING + textwrap.indent(textwrap.dedent(body), "    "))


def test_a_torchrun_line_with_changes_for_the_reference(cli, write):
    write("""
        world = int(os.environ["WORLD_SIZE"])
        assert sys.argv[1:] == [f"--dp={world}", *["--sharded"] * (world - 1)] and os.environ["BOTH"] == "a b"
        train(int(os.environ["RANK"]), world, 0, int(os.environ["SCALE"]))
    """)
    Path("torchrun").mkdir()
    changes = "--reference-set", "--dp 1", "--reference-drop", "--sharded", "--reference-env", "SCALE=1"
    line = "BOTH='a b' SCALE=2 torchrun --standalone --nproc_per_node=2 train.py --dp=2 --sharded"
    result = cli("compare", *changes, line)
    assert result.status == 0 and "2 ranks against 1" in result.stdout, result
    assert "nothing to compare" in cli("compare", "torchrun", "train.py").stderr


def test_spawned_ranks_are_followed(cli, write):
    """The seed that the parent draws is the same on every rank. The fault is a gradient that is summed."""
    write("mp.spawn(train, (gpus := torch.cuda.device_count(), torch.randint(99, ()).item()), gpus)")
    result = cli("compare", "--nproc", 2, "--json", "python", "train.py")
    assert result.status == 1, result
    assert (result.json["findings"][0]["kind"], result.json["findings"][0]["cause"]) == ("gradient", "factor")
    ran = cli("run", "--nproc", 2, "train.py")
    assert ran.status == 0 and "4 collectives matched" in ran.stdout and "were followed" in ran.stderr


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("mp.spawn(train, (3, None), 3)", "takes --nproc 3"),
        ("mp.spawn(train, (2, torch.nn.Linear(4, 2)), 2)", "Make the model inside"),
        ("mp.spawn(train, (2, torch.ones(2).share_memory_()), 2)", "share a tensor's memory"),
        ("mp.spawn(train, (2, mp.get_context('fork').SimpleQueue()), 2)", "cannot be followed"),
        ("(child := mp.get_context('fork').Process(target=train, args=(0, 2, None))).start(); child.join()", "RANK is"),
        ("subprocess.run('torchrun --nproc_per_node 2 inner.py', shell=True)", "in its place: torchrun --nproc"),
        ("from torch.distributed.run import main; main(['inner.py', 'a'])", "what that starts: inner.py a"),
        ("subprocess.run([sys.executable, 'inner.py'], env={'RANK': '5'})", "RANK is set"),
    ],
)
def test_ranks_that_cannot_be_followed_get_a_message(cli, write, body, phrase):
    write(body)
    result = cli("run", "--nproc", 2, "train.py")
    assert result.status == 2 and phrase in result.stderr and "refshard: train.py:" in result.stderr, result


def test_lightnings_count_is_read_from_its_refusal():
    refusal = "ValueError: You set `devices=2` and `num_nodes=3` in Lightning, but the product (2 * 3) does not match"
    assert "--nproc 6 --nnodes 3," in other_count(refusal)
    assert "--nproc 2," in other_count("You requested gpu: [0, 1]\n But your machine only has: [0]")
    assert other_count("You requested gpu: [1]") is None
