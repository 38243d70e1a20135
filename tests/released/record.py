"""Records a release: what its user manual shows, and a file of each format. From the root of this checkout:

    python -m tests.released.record CHECKOUT_OF_THE_RELEASE

The record is named for the version in our pyproject.toml, less any `.dev0`. It is never edited or overwritten.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.pages import ROOT, copy_inputs
from tests.released import shown, stored
from tests.released.manual import Manual
from tests.released.surface import (
    describe_commands,
    describe_path,
    describe_samples,
    keys_of,
    lost,
    reachable_as_attributes,
    resolve,
    run_for_json,
    split_parameter,
)

RECORDS = Path("tests/data/released")


def next_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return project["version"].partition(".dev")[0]


def shown_parameters(name, parameters, manual, shows_all=False):
    """The required parameters, and the optional ones that the manual shows. After a gap they count only by keyword."""
    keywords = manual.keywords.get(name, set()) | set(shown.ARGUMENTS.get(name, "").split())
    kept = []
    for at, (kind, parameter, default) in enumerate(map(split_parameter, parameters)):
        by_position = kind.startswith("POSITIONAL") and at < manual.most_positional.get(name, 0)
        is_required = not default and not kind.startswith("VAR_")
        if shows_all or by_position or is_required or parameter in keywords:
            if kind == "POSITIONAL_OR_KEYWORD" and len(kept) < at:
                kind = "KEYWORD_ONLY"
            if default and parameter in shown.FREE_DEFAULTS:
                default = "..."
            kept.append(f"{kind} {parameter} {default}".strip())
    return kept


def shown_path(path, manual):
    description, name = describe_path(path), path.rpartition(".")[2]
    assert description is not None, f"The manual shows {path}, which the release lacks"
    if "parameters" not in description:
        return description
    is_class = isinstance(resolve(path), type)
    if is_class and name not in manual.keywords and name not in shown.ARGUMENTS:
        return {}
    # A counterpart is said to take torch's arguments.
    shows_all = path in manual.counterparts and not is_class
    return {"parameters": shown_parameters(name, description["parameters"], manual, shows_all)}


def shown_members(samples, manual):
    names = {expression: members.split() for expression, members in shown.MEMBERS.items()}
    described = describe_samples(samples, names)
    require_shown(names, described, [name for members in names.values() for name in members], manual)
    for members in described.values():
        for name, description in members.items():
            if description:
                description["parameters"] = shown_parameters(name, description["parameters"], manual)
    return described


def shown_keys(patterns, document, manual):
    keys = sorted({key for pattern in patterns.split() for key in expand_braces(pattern)})
    require_shown(keys, keys_of(document), re.findall(r"\w+", patterns), manual)
    return keys


def expand_braces(pattern):
    found = re.fullmatch(r"(.*?)\{(.*?)\}(.*)", pattern)
    if not found:
        return [pattern]
    return [found[1] + choice + rest for choice in found[2].split(",") for rest in expand_braces(found[3])]


def require_shown(listed, present, words, manual):
    """What shown.py lists must be in both the release and its manual."""
    problems = lost(listed, present, "The release")
    problems += [f"The manual lacks {word}" for word in words if word not in manual.words and "__" not in word]
    assert not problems, "\n".join(problems)


def shown_flags(manual):
    return {
        command: {flag: traits for flag, traits in flags.items() if flag in manual.flags or not flag.startswith("-")}
        for command, flags in sorted(describe_commands().items())
    }


def describe_release(manual, folder):
    paths = manual.paths | {f"{module}.{name}" for module, names in shown.PATHS.items() for name in names.split()}
    samples = f"STORED = {str(folder)!r}{shown.SAMPLES}"
    commands = {command.format(stored=folder): keys for command, keys in shown.JSON_KEYS.items()}
    return {
        "paths": {path: shown_path(path, manual) for path in sorted(paths)},
        "attributes": reachable_as_attributes(sorted(path for path in paths if path.startswith("refshard."))),
        "samples": samples.splitlines(),
        "members": shown_members(samples, manual),
        "flags": shown_flags(manual),
        "json_keys": {line: shown_keys(keys, run_for_json(line)[1], manual) for line, keys in commands.items()},
        "record_keys": shown_keys(shown.RECORD_KEYS, stored.written_by_record(), manual),
    }


def one_entry_per_line(value, depth, indent=""):
    if not depth:
        return json.dumps(value)
    if isinstance(value, list):
        return "[\n" + ",\n".join(f"{indent} {json.dumps(item)}" for item in value) + f"\n{indent}]"
    entries = (f"{json.dumps(key)}: {one_entry_per_line(item, depth - 1, indent + ' ')}" for key, item in value.items())
    return "{\n" + ",\n".join(f"{indent} {entry}" for entry in entries) + f"\n{indent}}}"


def write_record(checkout, version):
    """This runs in a scratch folder that has the release's code."""
    folder = RECORDS / version
    folder.mkdir(parents=True)
    answers = stored.write_files(folder.resolve())
    (folder / "answers.json").write_text(one_entry_per_line(answers, 1) + "\n")
    (folder / "manual.json").write_text(one_entry_per_line(describe_release(Manual(Path(checkout)), folder), 2) + "\n")


def record(checkout, version):
    target = ROOT / RECORDS / version
    if target.exists():
        sys.exit(f"{RECORDS / version} exists, and a record is never overwritten. Raise the version in pyproject.toml.")
    with tempfile.TemporaryDirectory(prefix="release") as scratch:
        copy_inputs(scratch)
        shutil.copytree(ROOT / "tests/released", Path(scratch, "tests/released"))
        shutil.copy(ROOT / "tests/pages.py", Path(scratch, "tests"))
        for package in (checkout / "refshard", checkout / "simulator/refshard_sim"):
            shutil.copytree(package, Path(scratch, package.name))
        program = "import sys, tests.released.record as record; record.write_record(*sys.argv[1:])"
        environment = os.environ | {"PYTHONPATH": scratch, "PYTHONHASHSEED": "0"}
        subprocess.run([sys.executable, "-c", program, checkout, version], cwd=scratch, env=environment, check=True)
        shutil.copytree(scratch / RECORDS / version, target)
    for older in (ROOT / RECORDS).glob("*/manual.json"):
        if older.parent != target:
            older.unlink()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    record(Path(sys.argv[1]).resolve(), next_version())
