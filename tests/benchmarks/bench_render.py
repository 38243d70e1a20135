"""Drawing a large tensor on many ranks."""

import compileall
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import refshard
from refshard.text import format_bytes
from tests.benchmarks.harness import format_seconds, median_time, report

REFSHARD = str(Path(sys.executable).with_name("refshard"))
PICTURES = {
    "layout, 32x32 blocks": "layout --mesh 32x32 --placements S(0),S(1)",
    "layout, 1,024 row shards": "layout --mesh 1024 --placements S(0)",
    "layout, FSDP2 over TP": "layout --mesh 128x8 --placements SS(0,8),S(0)",
    "redistribute, 3 steps": "redistribute --mesh 128x8 --from S(0),S(0) --to R,S(0)",
    "redistribute, direct": "redistribute --mesh 1024 --from S(0) --to S(1) --planner direct",
    "reads, rows to blocks": "reads --from-mesh 1024 --from S(0) --to-mesh 32x32 --to S(0),S(1)",
}


def children_cpu_time():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds_to_run(command):
    """The median CPU time of a fresh process, from start to exit."""
    return median_time(
        lambda each: subprocess.run(each, check=True, capture_output=True), [command] * 3, children_cpu_time
    )[0]


def main():
    # An installed package has its bytecode, as torch does here.
    compileall.compile_dir(Path(refshard.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "picture.svg"
        for name, command in PICTURES.items():
            seconds = seconds_to_run([REFSHARD, *command.split(), "128256x4096", "--svg", path])
            size = path.stat().st_size
            figure = f"{format_seconds(seconds)}, {format_bytes(size)}"
            report(f"128256x4096, 1,024 ranks: {name}", figure, "1 s, 2 MB", seconds <= 1 and size < 2_000_000)


if __name__ == "__main__":
    main()
