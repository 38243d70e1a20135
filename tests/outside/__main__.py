"""`python -m tests.outside FOLDER [NAME ...]`: `refshard run`, `compare` and `check` on outside programs."""

import argparse
import fnmatch
import importlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from tests.outside.fetching import prepare
from tests.outside.programs import PROGRAMS as OWN_PROGRAMS
from tests.outside.programs import Program

CHECKOUT = Path(__file__).parents[2]
PROGRAMS = OWN_PROGRAMS | {
    name: program
    for file in sorted((Path(__file__).parent / "frameworks").glob("*.py"))
    for name, program in importlib.import_module(f"tests.outside.frameworks.{file.stem}").PROGRAMS.items()
}
RESOLUTION = 1e-4
"""The error that must show in a typical gradient of a program that passes."""
_ENVIRONMENT = {
    "PYTHONPATH": f"{CHECKOUT}{os.pathsep}{CHECKOUT / 'simulator'}",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_HUB_KERNELS": "0",
}


def refshard(python: Path, folder: Path, program: Program, command: list[str]) -> subprocess.CompletedProcess[str]:
    """Run a command of this checkout's refshard on a program, from a clean start."""
    directory = folder / program.folder
    for path in (directory / name for name in program.leaves):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    script = program.script.split() if program.script.startswith("-m ") else [program.script]
    main = "from refshard.cli.main import main; main()"
    options = ["--json", "--timeout", "600", "--nproc", str(program.nproc)]
    return subprocess.run(
        [python, "-P", "-c", main, *command, *options, *script, *shlex.split(program.args)],
        cwd=directory,
        env=os.environ | _ENVIRONMENT,
        capture_output=True,
        text=True,
    )


def judge_run(status: int, report: dict[str, Any], _: Program) -> tuple[bool, str]:
    return status == 0, f"no finding; checked {report['checked']}" if status == 0 else f"exit {status}"


def judge_comparison(status: int, report: dict[str, Any], program: Program) -> tuple[bool, str]:
    warnings = sorted({warning["kind"] for warning in report["warnings"]})
    if status == 0:
        typical = report["resolution"]["typical"]
        verdict, reason, is_sharp = "PASS", f"resolves {100 * typical:.2g}%", typical <= RESOLUTION
    elif status == 1:
        first = report["findings"][0]
        verdict, reason = "FAIL", f"{first['cause']}: {first['message']}"
        is_sharp = program.cause in (None, first["cause"])
    else:
        verdict, reason, is_sharp = "NO VERDICT", report["inconclusive"], True
    is_expected = verdict == program.verdict and program.because in reason and warnings == sorted(program.warnings)
    ranks = f"{report['nproc']} ranks against {report['reference_nproc']}"
    return is_expected and is_sharp, "; ".join([f"{verdict} on {ranks}", reason.splitlines()[0], *warnings])


def check(python: Path, folder: Path, name: str, command: str) -> bool:
    program = PROGRAMS[name]
    if command == "compare" and program.plan is None:
        print(f"{name}, compare: not compared, since it has only one parallel plan", flush=True)
        return True
    if command == "run" and (program.cause or name.startswith("resume-")):
        return True
    flags, judge = (program.plan, judge_comparison) if command == "compare" else ((), judge_run)
    done = refshard(python, folder, program, [command, *flags])
    log = folder / f"{name}.{command}.log"
    log.write_text(done.stderr + done.stdout)
    if done.stdout.strip():
        is_expected, outcome = judge(done.returncode, json.loads(done.stdout), program)
    else:
        is_expected, outcome = False, f"exit {done.returncode}"
    print(f"{name}, {command}: {outcome}", *([] if is_expected else [f"(NOT AS EXPECTED, see {log})"]), flush=True)
    return is_expected


def check_grid(python: Path, folder: Path) -> bool:
    """The manual's settings for torchtitan. Its own data set is too large to fetch."""
    shutil.copy(CHECKOUT / "examples/torchtitan.toml", folder / "torchtitan/refshard.toml")
    command = [python, "-P", "-m", "refshard", "check", "--strict", "--args=--training.dataset_path tiny"]
    return subprocess.run(command, cwd=folder / "torchtitan", env=os.environ | _ENVIRONMENT).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the programs are, or are to be put")
    parser.add_argument("names", nargs="*", help=f"patterns such as zero-*, of: {', '.join(PROGRAMS)}")
    parser.add_argument("--only", choices=["run", "compare", "check"], help="use just one of the commands")
    options = parser.parse_intermixed_args()
    names = [name for pattern in options.names or ["*"] for name in fnmatch.filter(PROGRAMS, pattern) or [pattern]]
    if unknown := [name for name in names if name not in PROGRAMS]:
        parser.error(f"no program is called {', '.join(unknown)}")
    folder = options.folder.resolve()
    python = prepare(folder)
    commands = [command for command in ("run", "compare") if options.only in (None, command)]
    results = [check(python, folder, name, command) for name in names for command in commands]
    if "torchtitan" in names and options.only in (None, "check"):
        results.append(check_grid(python, folder))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
