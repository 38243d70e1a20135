"""A case's reproducer: the text of `program`, less what the case never runs."""

import ast
import itertools
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

from refshard.cases.training import Block, Net, Plan, TrainingCase
from refshard_sim.conformance.scripts import script
from refshard_sim.conformance.worlds import BOTH_BACKENDS

_MODULES = ("modules", "parallel", "trainer", "saving", "comparing")
_ENTRY = "wrong_weights"
_CALLED_BY_TORCH = {".__init__", ".forward"}
_ROLES = {TrainingCase: "case", Net: "net", Block: "block", Plan: "plan"}
_Definition = ast.FunctionDef | ast.ClassDef


def reproducer(case: TrainingCase) -> str:
    values: dict[str, Sequence[object]] = {"case": [case], "net": [case.net], "block": case.net.blocks}
    values["plan"] = [*case.plans, Plan()]
    texts = (files(f"{__package__}.program").joinpath(f"{name}.py").read_text(encoding="utf-8") for name in _MODULES)
    statements = [_Specializer(values).visit(node) for text in texts for node in ast.parse(text).body[1:]]
    definitions = _reachable([node for node in statements if isinstance(node, _Definition)])
    used = {name for node in definitions for name in _names_in(node)}

    def written(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(written, value))}]"
        if type(value) not in _ROLES:
            return repr(value)
        role = _ROLES[type(value)]
        fields = (f"{name}={written(getattr(value, name))}" for name in dir(value) if f"{role}.{name}" in used)
        return f"Fields({', '.join(fields)})"

    body = [
        f"case = {written(case)}",
        f"plans = {written(tuple(case.plans))}",
        f"dense = {written(Plan())}",
        f"make_mesh = lambda sizes, names: init_device_mesh({case.device!r}, sizes, mesh_dim_names=names)",
        f'expect("weights that differ from one rank\'s", [], list({_ENTRY}(case, plans, dense, make_mesh, folder)))',
    ]
    imports = ["from types import SimpleNamespace as Fields", "from torch.distributed import init_device_mesh"]
    imports += dict.fromkeys(_imports(statements, used))
    is_on_gpus = case.device == "cuda"
    return script(
        case.plan.world_size,
        ["torch.cuda.set_device(rank)", *body] if is_on_gpus else body,
        imports,
        [f"\n{ast.unparse(node)}\n" for node in definitions],
        BOTH_BACKENDS if is_on_gpus else "gloo",
    )


class _Specializer(ast.NodeTransformer):
    """Drops annotations, and each branch whose condition comes out the same for all that its names can stand for."""

    def __init__(self, values: Mapping[str, Sequence[object]]) -> None:
        self._values = values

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

    def generic_visit(self, node: ast.AST) -> ast.AST:
        for field in {"annotation", "returns"}.intersection(node._fields):
            setattr(node, field, None)
        super().generic_visit(node)
        if getattr(node, "body", None) == []:
            vars(node)["body"] = [ast.Pass()]
        return node


def _names_in(node: ast.AST) -> Iterator[str]:
    """Each variable, and each attribute both as `.name` and as `owner.name`."""
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name):
            yield inner.id
        elif isinstance(inner, ast.Attribute):
            yield from (f".{inner.attr}", ".".join(ast.unparse(inner).split(".")[-2:]))


def _reachable(definitions: list[_Definition]) -> list[_Definition]:
    """Less the functions, classes and methods that nothing names any more."""
    while True:
        used = {_ENTRY, *_CALLED_BY_TORCH, *(name for node in definitions for name in _names_in(node))}
        unused: list[tuple[list[Any], ast.stmt]] = [
            (definitions, node) for node in definitions if node.name not in used
        ]
        for owner in (node for node in definitions if isinstance(node, ast.ClassDef)):
            methods = (node for node in owner.body if isinstance(node, ast.FunctionDef))
            unused += [(owner.body, method) for method in methods if f".{method.name}" not in used]
        if not unused:
            return definitions
        for body, node in unused:
            body.remove(node)


def _imports(statements: list[ast.stmt], used: set[str]) -> Iterator[str]:
    for node in statements:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "module", "").startswith("refshard"):
            node.names = [alias for alias in node.names if (alias.asname or alias.name) in used - {"torch", "dist"}]
            if node.names:
                yield ast.unparse(node)
