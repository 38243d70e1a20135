"""Runs the examples of a Markdown page.

```python blocks run top to bottom in one namespace, and ```pycon blocks as doctests in the same one. In a ```console
block each `$ refshard ...` line runs, and must print the lines under it; `...` matches anything.

`python -m tests.pages PAGE...` replaces each command's output that no longer matches with the whole of the new one.
"""

import contextlib
import doctest
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

from refshard.cli.main import main

ROOT = Path(__file__).parent.parent
_FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_PROMPT = re.compile(r"^\$ ((?:[^\n]*\\\n)*[^\n]*)\n(.*?)(?=^\$ |\Z)", re.MULTILINE | re.DOTALL)
_OUR_COMMAND = re.compile(r"(\w+=\S*\s+)*refshard\b")
# These print through `sys.stdout` alone, so they can skip an interpreter's start-up, and share one import of torch.
_IN_PROCESS = {"layout", "redistribute", "reads", "op", "ckpt", "run", "compare", "check"}


class Block(NamedTuple):
    language: str
    text: str
    line: int


def blocks(text):
    for found in _FENCE.finditer(text):
        yield Block(found[2], textwrap.dedent(found[3]), text.count("\n", 0, found.start()) + 2)


def prose(text):
    return _FENCE.sub("", text)


def run_command(command):
    """The exit status, standard output and standard error of a shell line."""
    words = shlex.split(command.replace("\\\n", ""), comments=True)
    if words[0] == "refshard" and _IN_PROCESS.intersection(words[1:2]) and not re.search(r"[|;&>$]", command):
        stdout, stderr = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            try:
                main(words[1:])
            except SystemExit as exit:
                return exit.code, stdout.getvalue(), stderr.getvalue()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, shell=True, capture_output=True, text=True, timeout=600, env={**os.environ, "PATH": path}
    )
    return done.returncode, done.stdout, done.stderr


def _trimmed(text):
    return "\n".join(line.rstrip() for line in text.splitlines()).strip("\n") + "\n"


def _matches(shown, status, stdout, stderr):
    if not shown.strip():
        return status == 0
    check = doctest.OutputChecker().check_output
    return any(check(_trimmed(shown), _trimmed(output), doctest.ELLIPSIS) for output in (stdout, stdout + stderr))


def _check_console(block, name):
    for command, shown in _PROMPT.findall(block.text):
        if _OUR_COMMAND.match(command):
            status, stdout, stderr = run_command(command)
            assert _matches(shown, status, stdout, stderr), (
                f"{name}:{block.line}: `{command}` exited {status} and printed\n{stdout}{stderr}\n"
                f"but the page shows\n{shown}"
            )


def _check_pycon(block, name, namespace):
    test = doctest.DocTestParser().get_doctest(block.text, {}, name, name, block.line - 1)
    test.globs = namespace
    report = []
    result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(
        test, out=report.append, clear_globs=False
    )
    assert not result.failed, "".join(report)


def check_examples(text, name):
    """Run a page's examples in the current directory. An AssertionError gives the line of one that differs."""
    namespace = {"__name__": "__main__"}
    for block in blocks(text):
        if block.language == "python":
            exec(compile("\n" * (block.line - 1) + block.text, name, "exec"), namespace)
        elif block.language == "pycon":
            _check_pycon(block, name, namespace)
        elif block.language == "console":
            _check_console(block, name)


def copy_inputs(directory):
    """Give a working directory the files that pages may read."""
    for folder in ("examples", "tests/data"):
        shutil.copytree(ROOT / folder, Path(directory) / folder, symlinks=True)


def _refreshed(text):
    namespace = {"__name__": "__main__"}

    def command_and_output(found):
        result = run_command(found[1]) if _OUR_COMMAND.match(found[1]) else None
        if result is None or _matches(found[2], *result):
            return found[0]
        return f"$ {found[1]}\n{_trimmed(result[1] + result[2])}"

    def fence(found):
        if found[2] == "python":
            exec(textwrap.dedent(found[3]), namespace)
        return (
            found[0].replace(found[3], _PROMPT.sub(command_and_output, found[3])) if found[2] == "console" else found[0]
        )

    return _FENCE.sub(fence, text)


if __name__ == "__main__":
    os.environ["COLUMNS"] = "80"
    for page in [Path(name).resolve() for name in sys.argv[1:]]:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            copy_inputs(scratch)
            page.write_text(_refreshed(page.read_text(encoding="utf-8")), encoding="utf-8")
