"""`python -m tests.gpu FOLDER [PART ...]`: all that is to be tried on a real GPU, or on the stand-in if there is none.

It needs no network and no installed refshard. Each part keeps its results in FOLDER, and `report.md` there joins them.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
PART_SECONDS = 450
TRAIN, TF32 = "examples/train.py --device cuda", "tests/gpu/tf32_train.py --device cuda"
CONFORM = "conform --device {conform} --world 2 --world 4 --cases 30 --out {folder}/reproducers --area "
PARTS = {
    "claims": [CONFORM + "stand-in"],
    "layouts": [CONFORM + "layout,redistribute,cost"],
    "ops": [CONFORM + "ops,gradients"],
    "states": [CONFORM + "reads,offload,sharded-tensor,save-plan,state-dict,fsdp"],
    "run": [
        "run --device cuda --nproc 1 examples/gpu_train.py",
        f"run --device cuda --nproc 4 {TRAIN} --parallel fsdp+sp --dtype bfloat16",
        f"run --device cuda --nproc 4 {TF32} --parallel fsdp+tp",
    ],
    "compare": [
        f"compare --device cuda --nproc 2 {TRAIN} --parallel ddp --dtype bfloat16",
        f"compare --device cuda --nproc 4 {TF32} --parallel fsdp+tp",
    ],
    "record": [
        f"record --steps 2 --out {{scratch}}/one {TF32} --parallel fsdp",
        f"2 record --steps 2 --out {{scratch}}/two {TF32} --parallel fsdp",
        "compare {scratch}/one {scratch}/two",
    ],
}
"""Arguments of refshard, each of which must end with status 0. A number before them asks for that many ranks."""
ASK_TORCH = """
import json, torch
print(json.dumps([torch.__version__, [torch.cuda.get_device_name(at) for at in range(torch.cuda.device_count())]]))
"""


class Host(NamedTuple):
    torch: str
    gpus: list[str]

    def __str__(self):
        where = ", ".join(self.gpus) or "the stand-in, with no GPU. No CUDA kernel and no NCCL collective ran"
        return f"torch {self.torch} on {where}"


def places_of_ranks(count, host):
    """The variables of each rank of `record`, which starts none itself."""
    from refshard_sim.ranks.sharing import sharing_variables
    from refshard_sim.standin import variables_for_children

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": count}
    job |= {} if host.gpus else variables_for_children(count)
    for rank in range(count):
        own = {"RANK": rank, "LOCAL_RANK": rank % (len(host.gpus) or count), "GLOO_SOCKET_IFNAME": "lo"}
        yield job | own | (sharing_variables(rank) if 0 < len(host.gpus) < count else {})


def run_command(words, host, deadline):
    """Its exit status, which is None past the deadline, and what it printed."""
    count = int(words.pop(0)) if words[0].isdecimal() else 1
    places = list(places_of_ranks(count, host)) if words[0] == "record" else [{}]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        options = {"cwd": CHECKOUT, "stdout": output, "stderr": output, "start_new_session": True}
        environments = [os.environ | {name: str(value) for name, value in place.items()} for place in places]
        processes = [
            subprocess.Popen([sys.executable, "-m", "refshard", *words], env=env, **options) for env in environments
        ]
        try:
            statuses = [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
            status = next(filter(None, statuses), 0)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
        output.seek(0)
        return status, output.read()


def run_part(name, folder, host):
    deadline, results = time.monotonic() + PART_SECONDS, []
    with tempfile.TemporaryDirectory() as scratch:
        values = {"conform": "cuda" if host.gpus else "stand-in", "folder": folder, "scratch": scratch}
        for command in PARTS[name]:
            started, words = time.monotonic(), [word.format(**values) for word in shlex.split(command)]
            status, output = run_command(words, host, deadline)
            seconds = round(time.monotonic() - started)
            results.append({"command": shlex.join(words), "status": status, "seconds": seconds, "output": output})
            print(f"{name}: {outcome_of(results[-1])} in {seconds} s: refshard {shlex.join(words)}", flush=True)
    (folder / f"{name}.json").write_text(json.dumps({"host": str(host), "results": results}), encoding="utf-8")


def outcome_of(result):
    return {0: "passed", None: "OUT OF TIME"}.get(result["status"], f"EXIT STATUS {result['status']}")


def write_report(folder):
    """Returns the results, by part."""
    saved = {name: folder / f"{name}.json" for name in PARTS}
    parts = {name: json.loads(path.read_text(encoding="utf-8")) for name, path in saved.items() if path.exists()}
    lines = ["# refshard on a GPU", "", "| Part | Ran with | Command | Result | Seconds |", "|---|---|---|---|---|"]
    lines += [
        f"| {name} | {part['host']} | `{result['command']}` | {outcome_of(result)} | {result['seconds']} |"
        for name, part in parts.items()
        for result in part["results"]
    ]
    lines += [f"| {name} | | | not run | |" for name in PARTS if name not in parts]
    for result in (result for part in parts.values() for result in part["results"]):
        lines += ["", f"## `{result['command']}`", "", *(f"    {line}" for line in result["output"].splitlines())]
    (folder / "report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return {name: part["results"] for name, part in parts.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=f"default: {', '.join(PARTS)}")
    parser.add_argument("--wheels", type=Path, help="a folder with wheels of the packages that this Python lacks")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"no part is called {', '.join(unknown)}")
    folder, names = options.folder.resolve(), options.parts or list(PARTS)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as packages:
        if options.wheels:
            install = ["pip", "install", "--quiet", "--no-index", "--no-deps", f"--target={packages}"]
            subprocess.run([sys.executable, "-m", *install, *options.wheels.glob("*.whl")], check=True)
        sys.path[:0] = path = [str(CHECKOUT), str(CHECKOUT / "simulator"), packages]
        os.environ["PYTHONPATH"] = os.pathsep.join([*path, *filter(None, [os.environ.get("PYTHONPATH")])])
        host = Host(*json.loads(subprocess.check_output([sys.executable, "-c", ASK_TORCH])))
        for name in names:
            run_part(name, folder, host)
    results = write_report(folder)
    failed = sum(result["status"] != 0 for name in names for result in results[name])
    print(f"{f'{failed} did not pass' if failed else 'All passed'}, with {host}. The report is {folder / 'report.md'}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
