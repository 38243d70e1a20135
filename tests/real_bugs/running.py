"""Installing a release, and running one stage of a bug on it. Results are saved, so that nothing is done twice."""

import json
import os
import re
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.outside.fetching import _install
from tests.real_bugs.bug import DRIVERS, HERE, Bug

CHECKOUT = HERE.parents[1]
STAGES = ("confirm", "score")
_SHOWN_LINE = re.compile(r"\brank (\d+) ([a-z][a-z -]*): ((?:(?:-?\d[\d.e+-]*|-?inf|nan) ?)+)$", re.MULTILINE)
_QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled", "USE_HUB_KERNELS": "0"}


def read_shown(output: str) -> dict[str, list[list[float]]]:
    """A label's lines are joined, for each rank that printed it."""
    shown: dict[str, dict[int, list[float]]] = {}
    for rank, label, numbers in _SHOWN_LINE.findall(output):
        shown.setdefault(label, {}).setdefault(int(rank), []).extend(map(float, numbers.split()))
    return {label: [by_rank[rank] for rank in sorted(by_rank)] for label, by_rank in shown.items()}


@dataclass(frozen=True)
class Trial:
    """One stage of one bug on one release."""

    folder: Path
    name: str
    bug: Bug
    stage: str
    release: str

    def saved(self) -> dict[str, Any] | None:
        """The result, unless it is of other packages or another command."""
        path = self._path("json")
        result = json.loads(path.read_text()) if path.exists() else None
        return result if result and result["inputs"] == self._inputs() else None

    def run(self) -> None:
        python = self.folder / "venv/bin/python"
        if not python.exists():
            _install(python)
        environment = self._environment([self._package(python, pin) for pin in self.bug.pins(self.release)])
        bug = self.bug
        if self.stage == "confirm":
            command = ["tests.real_bugs.launch", str(bug.nproc)]
            launches = [bug.args] if bug.second_args is None else [bug.args, bug.second_args]
            environment.setdefault("PYTHONHASHSEED", "0")  # The ranks then share one import of torch.
        else:
            command, launches = ["refshard", "compare", "--json", "--timeout=600", *bug.flags], [bug.args]
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            lines = ([python, "-m", *command, DRIVERS / bug.driver, *shlex.split(args)] for args in launches)
            runs = [
                subprocess.run(line, cwd=scratch, env=environment, capture_output=True, text=True) for line in lines
            ]
        outputs = [run.stdout + run.stderr for run in runs]
        result = {"inputs": self._inputs(), "status": next((run.returncode for run in runs if run.returncode), 0)}
        if self.stage == "confirm":
            second = read_shown("".join(outputs[1:]))
            result["shown"] = read_shown(outputs[0]) | {f"second {label}": own for label, own in second.items()}
        else:
            result["report"] = json.loads(runs[0].stdout) if runs[0].stdout.strip() else None
        self._path("log").parent.mkdir(parents=True, exist_ok=True)
        self._path("log").write_text("".join(outputs))
        self._path("json").write_text(json.dumps(result, indent=1))

    def _path(self, suffix: str) -> Path:
        return self.folder / "results" / self.name / f"{self.stage}-{self.release}.{suffix}"

    def _inputs(self) -> str:
        bug = self.bug
        plan = bug.flags if self.stage == "score" else bug.nproc
        return repr((bug.pins(self.release), bug.absent, dict(bug.environment), bug.driver, bug.args, plan))

    def _package(self, python: Path, pin: str) -> Path:
        """A folder that has this release and nothing else. Bytecode is written there as modules are first used."""
        target = self.folder / "packages" / pin.replace("==", "-")
        if not target.exists():
            target.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as unfinished:
                options = ["--quiet", "--no-deps", "--no-compile", "--ignore-requires-python"]
                subprocess.run([python, "-m", "pip", "install", *options, f"--target={unfinished}/x", pin], check=True)
                Path(unfinished, "x").rename(target)
        return target

    def _environment(self, packages: list[Path]) -> dict[str, str]:
        path = os.pathsep.join(map(str, [HERE / "startup", *packages, CHECKOUT, CHECKOUT / "simulator"]))
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        own = {"PYTHONPATH": path, "ABSENT_MODULES": " ".join(self.bug.absent)}
        return inherited | _QUIET | own | dict(self.bug.environment)
