"""One file of each of our formats: how a release writes them, and the answers that they give."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import refshard as rs
from refshard.cli.main import main
from refshard_sim.ranks import Pool
from tests.released.surface import run_for_json

PROGRAMS = Path(__file__).parent / "programs"
TRAINING_RECORDS = {
    "one-rank": (1, "train.py plain"),
    "one-rank-jitter": (1, "--jitter train.py plain"),
    "ddp": (2, "train.py ddp"),
    "missing-all-reduce": (2, "train.py missing-all-reduce"),
    "fsdp2": (2, "train.py fsdp2"),
    "fused": (2, "train.py fused"),
}
# No command writes hints. These have every field, and describe the record `fused`.
HINTS = {
    "version": 1,
    "tensors": {
        "qkv.*": {"dim": 0, "sections": [4, 2, 2]},
        "mix.weight": {"dim": 1, "sections": [4, 2, 2]},
        "gate_up.weight": {"stride": 2},
    },
    "rename": [{"name": "last", "to": "head", "ranks": [0, 1]}],
}
_TIME = "device devices_per_host predicted_time"
_VERDICT = "exit_status first_finding compared"
QUESTIONS = {
    "layout --json shapes.json --placements train": "tensors model_bytes mesh bytes counts",
    "layout --json shapes.json --placements serve": "tensors model_bytes mesh bytes counts",
    **{
        f"redistribute --json {move} --mesh dp=2,tp=2 --topology topology.json": _TIME
        for move in (
            "513x64 --from S(0),S(1) --to R,R",
            "513x64 --from P,P --to S(0),R",
            "513x64 --from P,P --to R,S(0)",
        )
    },
    **{
        f"compare --json one-rank {candidate}{noise}": _VERDICT
        for candidate in ("ddp", "missing-all-reduce", "fsdp2", "fused --hints hints.json")
        for noise in ("", " --noise one-rank-jitter")
    },
    "check_files rank-0.ops rank-1.ops": "kinds values_checked",
}


def answer_to(question):
    """What the files in the working directory give for a command, or for `check_files` and its paths."""
    name, *paths = question.split()
    if name == "check_files":
        from refshard_sim.oracle.checker import check_files

        report = check_files(paths)
        return {"kinds": [finding.kind for finding in report.findings], "values_checked": report.values_checked}
    status, document = run_for_json(question)
    if name != "compare":
        return document
    first = [{key: finding[key] for key in ("kind", "name", "cause")} for finding in document["findings"][:1]]
    return {"exit_status": status, "first_finding": first, "compared": sorted(document["compared"])}


def run_ranks(count, arguments):
    """Run `python ARGUMENTS` once for each rank, with torchrun's variables, in the folder of the programs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(count)}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in map(str, range(count)):
            environment = os.environ | job | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(subprocess.Popen([sys.executable, *arguments], env=environment, cwd=PROGRAMS))
            stack.callback(ranks[-1].kill)
        assert not any(process.wait(timeout=300) for process in ranks), f"{arguments} failed"


def _record_to_the_end(folder):
    with contextlib.suppress(SystemExit):
        main(["record", "--out", folder, "--steps", "10", str(PROGRAMS / "train.py"), "fsdp2"])


def written_by_record():
    """The steps of a record that `refshard record` writes now. A pool's rank need not import torch again."""
    with tempfile.TemporaryDirectory() as scratch, Pool(1) as pool:
        pool.run(_record_to_the_end, scratch).unwrap()
        return [json.loads(path.read_text()) for path in Path(scratch).glob("rank-00000/step-*.json")]


def _shapes_file():
    source = {"embedding": [50, 6], "layers.{0..3}.{wq,wo}": {"shape": [13, 6], "dtype": "bfloat16"}, "step": []}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "source.json").write_text(json.dumps({"version": 1, "tensors": source}))
        model = rs.read_model(Path(scratch, "source.json"))
    train = rs.PlacementRules(rs.parse_mesh("pp=2,dp=2,tp=2"), ["layers.{0..3}.*=@pp", "@pp=0", "S(0)[1],S(0)[0]"])
    serve = rs.PlacementRules(rs.Mesh(ranks=[8, 9, 10]), ["*.wo=S(1)", "S(0)"])
    return model.to_json({"train": train, "serve": serve})


def write_files(folder):
    """Fill a folder with a file of each format, and return the answers that they give."""
    (folder / "shapes.json").write_text(_shapes_file())
    (folder / "hints.json").write_text(json.dumps(HINTS, indent=2) + "\n")
    run_for_json("calibrate --json --mesh dp=2,tp=2 --max-mib 1 --repeats 3 --cases 5 --out topology.json")
    shutil.move("topology.json", folder)
    run_ranks(2, ["capture_ops.py", str(folder)])
    for name, (ranks, arguments) in TRAINING_RECORDS.items():
        run_ranks(ranks, ["-m", "refshard", "record", "--out", str(folder / name), "--steps", "3", *arguments.split()])
    with contextlib.chdir(folder):
        answers = {question: answer_to(question) for question in QUESTIONS}
    return {question: {key: answers[question][key] for key in keys.split()} for question, keys in QUESTIONS.items()}
