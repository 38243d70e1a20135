"""The part of our own source that one case runs, as the text of a program that needs only torch."""

import ast
import itertools
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

from refshard_sim.conformance.scripts import IMPORTED

_CALLED_BY_TORCH = ("__", "forward", "finish_plan")
_Definition = ast.FunctionDef | ast.ClassDef


class Excerpt:
    """What the function `entry` needs of some modules, which are named from `refshard_sim` down.

    `values` has all that some variables can stand for. A branch that none of those takes is left out.
    `replacements` is source that takes the place of the definitions with the same names.
    """

    def __init__(
        self, modules: Sequence[str], entry: str, values: Mapping[str, Sequence[object]], replacements: str = ""
    ) -> None:
        paths = (files("refshard_sim").joinpath(f"{module.replace('.', '/')}.py") for module in modules)
        texts = [*(path.read_text(encoding="utf-8") for path in paths), replacements]
        specializer = _Specializer(values)
        statements = [specializer.visit(node) for text in texts for node in ast.parse(text).body]
        by_name = {node.name: node for node in statements if isinstance(node, _Definition)}
        definitions = _reachable(list(by_name.values()), entry)
        self.used = {name for node in definitions for name in _names_in(node)}
        """Each variable, and each attribute both as `.name` and as `owner.name`."""
        self.imports = list(dict.fromkeys(_imports([*statements, *specializer.imports], self.used - IMPORTED)))
        self.definitions = [f"\n{ast.unparse(node)}\n" for node in definitions]


class _Specializer(ast.NodeTransformer):
    """Drops annotations, and each branch whose condition comes out the same for all that its names can stand for."""

    def __init__(self, values: Mapping[str, Sequence[object]]) -> None:
        self._values = values
        self.imports: list[ast.stmt] = []

    def _truth(self, test: ast.expr) -> bool | None:
        names = sorted({node.id for node in ast.walk(test) if isinstance(node, ast.Name)})
        if not self._values.keys() >= set(names):
            is_and = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
            return False if is_and and False in map(self._truth, getattr(test, "values", ())) else None
        code = compile(ast.Expression(test), "<program>", "eval")  # Our own source, and no user's text.
        bindings = itertools.product(*(self._values[name] for name in names))
        outcomes = {bool(eval(code, dict(zip(names, binding)))) for binding in bindings}
        return outcomes.pop() if len(outcomes) == 1 else None

    def visit_If(self, node: ast.If | ast.IfExp) -> Any:
        truth = self._truth(node.test)
        self.generic_visit(node)
        return node if truth is None else node.body if truth else node.orelse

    visit_IfExp = visit_If

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return node.value and ast.Assign([node.target], self.visit(node.value), lineno=node.lineno)

    def visit_Call(self, node: ast.Call) -> Any:
        """`private("module:name")` becomes the name, and an import of it."""
        if not (isinstance(node.func, ast.Name) and node.func.id == "private"):
            return self.generic_visit(node)
        module, _, name = f"torch.distributed.{ast.literal_eval(node.args[0])}".replace(":", ".").rpartition(".")
        self.imports.append(ast.ImportFrom(module, [ast.alias(name)], 0))
        return ast.Name(name)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        for field in {"annotation", "returns"}.intersection(node._fields):
            setattr(node, field, None)
        super().generic_visit(node)
        if isinstance(body := getattr(node, "body", None), list):
            returns = [at for at, statement in enumerate(body) if isinstance(statement, ast.Return)]
            body[:] = body[: returns[0] + 1] if returns else body or [ast.Pass()]
        return node


def _names_in(node: ast.AST) -> Iterator[str]:
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name):
            yield inner.id
        elif isinstance(inner, ast.Attribute):
            yield from (f".{inner.attr}", ".".join(ast.unparse(inner).split(".")[-2:]))


def _reachable(definitions: list[_Definition], entry: str) -> list[_Definition]:
    """The definitions, less the functions, classes and methods that nothing else names any more."""
    while True:
        used = {entry, *(name for node in definitions for name in _names_in(node) if name != node.name)}
        unused: list[tuple[list[Any], ast.stmt]] = [
            (definitions, node) for node in definitions if node.name not in used
        ]
        for owner in (node for node in definitions if isinstance(node, ast.ClassDef)):
            methods = (node for node in owner.body if isinstance(node, ast.FunctionDef))
            optional = (method for method in methods if not method.name.startswith(_CALLED_BY_TORCH))
            unused += [(owner.body, method) for method in optional if f".{method.name}" not in used]
        if not unused:
            return definitions
        for body, node in unused:
            body.remove(node)


def _imports(statements: list[ast.stmt], wanted: set[str]) -> Iterator[str]:
    for node in statements:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "module", "").startswith("refshard"):
            node.names = [alias for alias in node.names if (alias.asname or alias.name) in wanted]
            if node.names:
                yield ast.unparse(node)
