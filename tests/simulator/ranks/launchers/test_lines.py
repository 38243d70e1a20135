"""Launch lines, as their launchers read them."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from refshard.errors import InputError, InputWarning, UnavailableError
from refshard_sim.ranks.launchers import job_from_line, on_ranks


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name in ("train.py", "my train.py"):
        Path(name).touch()
    Path("go").write_text("#!/usr/bin/env bash\n")


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"{package} is not installed")


def summary(job):
    words = [*["-m"] * job.module, job.script, *filter(None, [job.local_rank_flag]), *job.args]
    return f"{job.nnodes}x{job.nproc // job.nnodes} {' '.join(words)}"


@pytest.mark.parametrize(
    ("line", "options", "expected"),
    [
        ("my train.py", {}, "1x4 my train.py"),
        ("python3 -u 'my train.py' -u  # for now", {"nproc": 2}, "1x2 my train.py -u"),
        ("env CUDA_VISIBLE_DEVICES=4,5,6 python -um train a=1", {}, "1x3 -m train a=1"),
        ("torchrun train.py --nproc_per_node 3", {}, "1x1 train.py --nproc_per_node 3"),
        ("torchrun --nnodes 2 train.py", {"nproc": 6}, "2x3 train.py"),
        ("torchrun --standalone \\\n  --nproc_per_node=2 --log-dir logs -m train '$x'", {}, "1x2 -m train $x"),
        ("torchrun --nnodes=1:3 --node_rank=2 --nproc-per-node 2 --rdzv_backend c10d train.py", {}, "3x2 train.py"),
        ("CUDA_VISIBLE_DEVICES=2,3 torchrun --nproc_per_node=gpu train.py", {}, "1x2 train.py"),
        ("python -m torch.distributed.run --nproc-per-node auto --no-python python train.py x", {}, "1x4 train.py x"),
        ("python3 -m torch.distributed.launch --nproc_per_node 2 train.py x", {}, "1x2 train.py --local-rank x"),
        ("torch.distributed.launch --use_env train.py", {"module": True}, "1x1 train.py"),
    ],
)
def test_lines(line, options, expected):
    assert summary(job_from_line(line, **options)) == expected
    assert not os.path.exists("logs")


@pytest.mark.parametrize(
    ("line", "options", "phrase"),
    [
        ("torchrun --nproc_per_node 8 train.py", {"nproc": 2}, "starts 8 ranks on 1 host, but --nproc is 2"),
        ("torchrun --nproc_per_node 8 --nnodes 16 train.py", {}, "128 ranks on 16 hosts"),
        ("torchrun --typo train.py", {}, "torchrun refuses the line: unrecognized arguments: --typo"),
        ("torchrun --no-python ./go", {}, "no Python script"),
        ("srun -N 2 torchrun --nnodes 2 train.py", {}, "from `torchrun --nnodes 2` on"),
        ("mpirun -np 2 python train.py", {}, "none of Slurm's or MPI's"),
        ("nosuchtool run torchrun train.py", {}, "from `torchrun train.py` on"),
        ("bash run.sh", {}, "line that it runs"),
        ("torchrun --nnodes $N train.py", {}, "takes a shell"),
        ("cd src && torchrun train.py", {}, "takes a shell"),
        ("python -c 'print(1)'", {}, "name a script"),
        ("A=1 B=2", {}, "names no script"),
        ("accelerate config", {}, "only `accelerate launch`"),
    ],
)
def test_refusals(line, options, phrase):
    with pytest.raises(InputError, match=phrase):
        job_from_line(line, **options)


def test_a_script_may_have_a_launchers_name_and_a_launcher_a_path():
    Path("deepspeed").write_text("import torch")
    assert summary(job_from_line("deepspeed", ["--num_gpus", "2"])) == "1x4 deepspeed --num_gpus 2"
    Path("bin").mkdir()
    Path("bin/torchrun").write_text("#!/usr/bin/python\nfrom torch.distributed.run import main")
    with pytest.warns(InputWarning, match=sys.executable):
        job = job_from_line("bin/torchrun --rdzv-id 7 --master_addr head --nproc-per-node 2 train.py")
    variables = job.environment(1, 5, "cpu")
    assert [variables[name] for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "RANK")] == ["7", "127.0.0.1", "1"]


@needs("accelerate")
def test_accelerate_builds_the_variables_and_the_reference_keeps_fsdp():
    Path("fsdp.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 8\nnum_machines: 2\nmachine_rank: 1\nmain_process_ip: head\n"
        "mixed_precision: bf16\nfsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: false}\n"
        "parallelism_config: {parallelism_config_dp_shard_size: 2, parallelism_config_tp_size: 2}\n"
    )
    job = job_from_line("accelerate launch --config_file fsdp.yaml --num_processes 4 train.py --cpu")
    names = "ACCELERATE_USE_FSDP FSDP_VERSION ACCELERATE_MIXED_PRECISION PARALLELISM_CONFIG_TP_SIZE".split()  # noqa: SIM905
    assert summary(job) == "2x2 train.py --cpu" and [job.env[name] for name in names] == ["true", "2", "bf16", "2"]
    reference = on_ranks(job, 1)
    assert [reference.env[name] for name in names] == ["true", "2", "bf16", "1"]
    assert reference.env["ACCELERATE_USE_PARALLELISM_CONFIG"] == "false"


@needs("deepspeed")
def test_deepspeed_reads_its_hostfile_and_names_the_ranks_places():
    Path("hosts").write_text("a.invalid slots=4\nb.invalid slots=4\nc.invalid slots=4\n")
    Path(".deepspeed_env").write_text("NCCL_DEBUG=INFO\n")
    job = job_from_line("deepspeed -H hosts --include a.invalid:2,3@c.invalid:0,1 --module train --deepspeed z.json")
    assert summary(job) == "2x2 -m train --local_rank --deepspeed z.json"
    variables = job.environment(2, 5, "cpu")
    names = ("RANK", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "NCCL_DEBUG", "LOCAL_WORLD_SIZE")
    assert [variables.get(name) for name in names] == ["2", "0", "2", "1", "2", "INFO", None]


def test_a_launcher_that_is_not_installed(monkeypatch):
    from refshard_sim.ranks.launchers.asking import read_here
    from refshard_sim.ranks.launchers.launch import Hosts
    from refshard_sim.ranks.launchers.line import read_command

    monkeypatch.setitem(sys.modules, "deepspeed.launcher.runner", None)
    refusal = read_here(read_command(["deepspeed", "train.py"]), Hosts())
    assert isinstance(refusal, UnavailableError) and "needs deepspeed" in str(refusal)
