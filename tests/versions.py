"""`make versions`: the tests of `run`, `compare` and the plugin, on each release and at pyproject.toml's extremes.

Each environment is built on first use, in ~/.cache/refshard/versions. Options that are not listed here go to pytest.
"""

import argparse
import subprocess
import sys
import tomllib
from pathlib import Path

from refshard.releases import RELEASES

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TESTS = [f"tests/simulator/{name}" for name in ("ranks", "capture", "oracle", "watch", "testing")]
NEWEST_PYTHON = "python3.14"


def environments():
    """Each one's Python, and what it holds to a version. Everything else is the newest that pip finds."""
    extras = PROJECT["optional-dependencies"]
    allowed = [*PROJECT["dependencies"], *extras["torch"], *(need for need in extras["pytest"] if ">=" in need)]
    oldest = f"python{PROJECT['requires-python'].removeprefix('>=')}", [need.replace(">=", "==") for need in allowed]
    releases = {f"torch-{release}": (sys.executable, [f"torch=={release}.*"]) for release in RELEASES}
    return {"oldest": oldest, **releases, "newest": (NEWEST_PYTHON, [])}


def build(folder, python, pins):
    if not folder.exists():
        subprocess.run([python, "-m", "venv", folder], check=True)
    install = ["-m", "pip", "install", "--quiet", *pins, "tqdm", "--editable", f"{ROOT}[pytest]"]
    subprocess.run([folder / "bin/python", *install], check=True)
    return folder / "bin/python"


def main():
    known = environments()
    parser = argparse.ArgumentParser(prog="python -m tests.versions", description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", action="append", choices=known, help="run only this environment; repeatable")
    parser.add_argument("--python", action="append", default=[], metavar="NAME=PATH", help="use one that is built")
    options, for_pytest = parser.parse_known_args()
    given = dict(each.partition("=")[::2] for each in options.python)
    verdicts = {}
    for name in options.only or known:
        try:
            python = given.get(name) or build(Path.home() / ".cache/refshard/versions" / name, *known[name])
        except (OSError, subprocess.CalledProcessError) as error:
            verdicts[name] = f"not run: {error}"
            continue
        tests = subprocess.run([python, "-m", "pytest", "-q", *TESTS, *for_pytest], cwd=ROOT, check=False)
        verdicts[name] = "FAILED" if tests.returncode else "passed"
    print(*(f"{name:<12}{verdict}" for name, verdict in verdicts.items()), sep="\n")
    return int(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
