"""Reads a checkout's user manual: the words of its code, the import paths, and the calls that it shows."""

import ast
import contextlib
import doctest
import re
from collections import defaultdict

from tests.pages import blocks, prose

# Two are for contributors, and the changelog names what is gone.
_OTHER_PAGES = ("contributing.md", "architecture.md", "changelog.md")


class Manual:
    def __init__(self, checkout):
        pages = [checkout / "README.md", *sorted(checkout.glob("notes/**/*.md"))]
        texts = [page.read_text(encoding="utf-8") for page in pages if page.name not in _OTHER_PAGES]
        self.code = [piece for text in texts for piece in _code_of(text)]
        self.words = set(re.findall(r"\w+", "\n".join(self.code)))
        self.flags = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", "\n".join(self.code)))
        self.keywords = defaultdict(set)
        self.most_positional = defaultdict(int)
        for name, call in _calls_in(self.code):
            self.keywords[name] |= {keyword.arg for keyword in call.keywords}
            self.most_positional[name] = max(self.most_positional[name], len(call.args))
        counterparts = (checkout / "notes/reference/counterparts.md").read_text(encoding="utf-8")
        self.counterparts = _paths_in(counterparts)
        self.paths = _paths_in("\n".join(self.code))


def _code_of(text):
    yield from re.findall(r"`([^`]+)`", prose(text))
    for block in blocks(text):
        yield block.text
        if block.language == "pycon":
            yield from (example.source for example in doctest.DocTestParser().get_examples(block.text))


def _paths_in(code):
    code = re.sub(r"\brs\.", "refshard.", code)
    code = re.sub(r"(?<![\w.])(ops|checkpoint|state_dict|strategies)(\.\w+)(?=\()", r"refshard.\1\2", code)
    paths = set(re.findall(r"\brefshard(?:_sim)?(?:\.\w+)+", code))
    for module, names in re.findall(r"from (refshard[\w.]*) import ([\w, ]+)", code):
        paths |= {f"{module}.{name.strip()}" for name in names.split(",")}
    return paths


def _calls_in(code):
    """Each call in the pieces that are Python, or shorthand for it such as `.matching(keys=)`."""
    for piece in code:
        with contextlib.suppress(SyntaxError):
            for node in ast.walk(ast.parse(re.sub(r"=(?=[,)])", "=...", piece.lstrip(".@")))):
                if isinstance(node, ast.Call):
                    yield ast.unparse(node.func).rpartition(".")[2], node
