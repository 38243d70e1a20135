"""Two torchrun agents on loopback stand for two nodes."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

from refshard.errors import InputError, UnavailableError
from refshard_sim.conformance.worlds import JobWorlds, World

# Torchrun reports only whether all of its ranks succeeded, so a shell notes each one's status.
NOTE_STATUS = [
    "--no-python",
    "sh",
    "-c",
    'trap : TERM; "$@"; s=$?; echo $s > status.$RANK; exit $s',
    "-",
    sys.executable,
]

# Every process that Python forks with DTensor loaded gets an all-gather whose result is back to front.
BACKWARDS_GATHER = """
    import os, sys

    def plant():
        if types := sys.modules.get("torch.distributed.tensor.placement_types"):
            gather = types.Shard._to_replicate_tensor
            types.Shard._to_replicate_tensor = lambda self, *args, **kw: gather(self, *args, **kw).flip(self.dim)

    os.register_at_fork(after_in_child=plant)
"""

MISHAPS = """
    import dataclasses, itertools, json, os, pathlib, signal, sys, time

    import refshard_sim.__main__ as entry
    from refshard_sim.ranks.torchrun_agent import RankAgent
    from refshard_sim.ranks.torchrun import JobPool, current_job

    def total(mishap=None):
        import torch, torch.distributed as dist

        if mishap and dist.get_rank() == 1:
            {"raise": lambda: 1 / 0, "abort": os.abort, "hang": lambda: time.sleep(600)}[mishap]()
        value = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(value)
        return int(value), int(os.environ["GROUP_RANK"])

    def mishaps_then_command(run_command=entry._run_command):
        pool, seen = JobPool(current_job(), [0, 1], "cpu", "gloo"), {}
        for mishap, limit in [("raise", 120), ("abort", 120), ("hang", 1)]:
            seen[mishap] = dataclasses.asdict(pool.run(total, mishap, timeout=limit))
            seen[f"after {mishap}"] = pool.run(total, timeout=120).values
        seen["alone"] = JobPool(current_job(), [1], "cpu", "gloo").run(total, timeout=120).values
        pathlib.Path("seen.json").write_text(json.dumps(seen))
        return run_command()

    def send_until_lost(*arguments, send=RankAgent.send, calls=itertools.count()):
        if os.environ["RANK"] == "1" and os.path.exists("seen.json") and next(calls) == 8:
            os.kill(os.getpid(), signal.SIGKILL)
        return send(*arguments)

    RankAgent.send, entry._run_command = send_until_lost, mishaps_then_command
    sys.exit(entry.main())
"""


def run_agents(folder, ranks_per_node, arguments, second_node=None):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={ranks_per_node}"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    agents = []
    try:
        for node, extra in enumerate([{}, second_node or {}]):
            with open(folder / f"out.{node}", "w") as out, open(folder / f"err.{node}", "w") as err:
                command = [*launch, f"--node-rank={node}", *arguments]
                agents.append(subprocess.Popen(command, cwd=folder, env=loopback | extra, stdout=out, stderr=err))
        statuses = [agent.wait(900) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    print(*(path.read_text() for path in sorted(folder.glob("err.*"))))
    assert (folder / "out.1").read_text() == ""
    return statuses, json.loads((folder / "out.0").read_text())


def rank_statuses(folder):
    return [int(path.read_text()) for path in sorted(folder.glob("status.*"))]


@pytest.mark.long
def test_two_agents_pass(tmp_path):
    command = ["-m", "refshard_sim", "conform", "--area=layout,redistribute,reads", "--cases=20", "--json"]
    statuses, report = run_agents(tmp_path, 2, command)
    assert statuses == [0, 0]
    for area in report["areas"].values():
        assert (area["diverged"], area["skipped"]) == (0, None)
        assert area["worlds"] == [{"ranks": 4, "backend": "gloo", "gpus": 0, "hosts": 2, "cases": 20}]
    assert sum(area["known"] for area in report["areas"].values()) > 0


@pytest.mark.long
def test_a_fault_on_the_second_node_fails_every_rank(tmp_path):
    (tmp_path / "planted").mkdir()
    (tmp_path / "planted/sitecustomize.py").write_text(textwrap.dedent(BACKWARDS_GATHER))
    command = [*NOTE_STATUS, "-m", "refshard_sim", "conform", "--area=redistribute", "--cases=60", "--json"]
    statuses, report = run_agents(tmp_path, 1, command, {"PYTHONPATH": str(tmp_path / "planted")})
    assert all(statuses)
    assert rank_statuses(tmp_path) == [1, 1]
    mismatch = report["areas"]["redistribute"]["divergences"][0]["mismatches"][0]
    assert (mismatch["side"], [row["rank"] for row in mismatch["ranks"]]) == ("torch", [1])


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "mishaps.py").write_text(textwrap.dedent(MISHAPS))
    command = [*NOTE_STATUS, "mishaps.py", "conform", "--area=layout,cost", "--cases=50", "--json"]
    _, report = run_agents(folder, 1, command)
    return SimpleNamespace(folder=folder, report=report, seen=json.loads((folder / "seen.json").read_text()))


@pytest.mark.parametrize(
    ("mishap", "kinds"),
    [("raise", ["stranded", "error"]), ("abort", ["stranded", "crash"]), ("hang", ["hang", "hang"])],
)
def test_the_job_outlives_a_case_that_breaks_its_ranks(troubled, mishap, kinds):
    failures = troubled.seen[mishap]["failures"]
    assert [failure["kind"] for failure in failures] == kinds
    assert "in total" in failures[1]["traceback"]
    assert troubled.seen[f"after {mishap}"] == [[3, 0], [3, 1]]


def test_a_world_may_leave_out_the_leader(troubled):
    assert troubled.seen["alone"] == [[1, 1]]


def test_a_lost_rank_ends_the_run_with_the_report_so_far(troubled):
    layout, cost = troubled.report["areas"].values()
    assert "lost" in troubled.report["ended_early"]
    assert 0 < layout["cases"] < 50
    assert (layout["diverged"], cost["cases"]) == (0, 0)
    assert layout["skipped"] and cost["skipped"]
    assert rank_statuses(troubled.folder)[0] == 2


def fake_job(nodes, **answers):
    return SimpleNamespace(size=len(nodes), nodes=nodes, ask=lambda method, *_: answers[method])


def test_a_smaller_world_spreads_over_the_nodes():
    worlds = JobWorlds(fake_job("aaaabbbb"))
    assert (worlds.sizes(), worlds.members(4), worlds.world(2)) == ((8,), [0, 1, 4, 5], World(2, "gloo", 0, 2))
    with pytest.raises(InputError, match="world of 9 in a job of 8 ranks"):
        worlds.sizes([9])


def test_nccl_takes_one_rank_of_each_gpu():
    worlds = JobWorlds(fake_job("aaaabbbb", gpu="ppqqrrrr"), "cuda")
    assert [worlds.world(size) for size in worlds.sizes()] == [World(8, "gloo", 3, 2), World(3, "nccl", 3, 2)]
    assert worlds.members(3) == [0, 2, 4]


def test_checkpoints_need_a_folder_that_every_node_sees(tmp_path):
    with pytest.raises(UnavailableError, match="--scratch"):
        JobWorlds(fake_job("ab", sees=[True, False])).shared_folder()
    with JobWorlds(fake_job("ab", sees=[True, True]), scratch=tmp_path).shared_folder() as folder:
        assert os.path.dirname(folder) == str(tmp_path)
    assert not list(tmp_path.iterdir())
