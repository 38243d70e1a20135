"""A reproducer for the areas about state dicts: the text of torch's side in `bridge.state`, and the case's values."""

import pprint
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from refshard_sim.conformance.excerpt import Excerpt
from refshard_sim.conformance.scripts import indented, script

# Warm ranks share their meshes' groups. A script needs no such thing.
_OWN_MESHES = """
def mesh_of(ranks):
    shape = torch.tensor(ranks).shape
    return DeviceMesh("cpu", ranks, mesh_dim_names=tuple(f"dim{dim}of{list(shape)}" for dim in range(len(shape))))
"""


def reproducer(
    world_size: int, target: str, call: SimpleNamespace, needs_folder: bool, answers: Sequence[Mapping[str, Any]] | None
) -> str:
    """A program that calls `module:function`, and expects each rank's answers. With none, it expects an error."""
    module, function = target.split(":")
    modules = ["bridge.state.tensors", f"bridge.state.{module}"]
    excerpt = Excerpt(modules, function, {"call": [call], "kind": list(set(_kinds_in(call)))}, _OWN_MESHES)
    run = f"seen = {function}(call{', folder' if needs_folder else ''})"
    body = _assigned("call", call)
    if answers is None:
        body += ["try:", *indented([run]), "except Exception as error:"]
        body += ["    print(repr(error))", "else:", '    expect("outcome", "an error", seen)']
    else:
        body += [*_assigned("answers", answers), run]
        body += ["for name, value in answers[rank].items():", "    expect(name, value, seen.get(name))"]
    imports = ["from types import SimpleNamespace as namespace", *excerpt.imports]
    if any("OrderedDict(" in line for line in body):
        imports.append("from collections import OrderedDict")
    return script(world_size, body, imports, excerpt.definitions)


def _assigned(name: str, value: object) -> list[str]:
    return [f"{name} = (", *indented(pprint.pformat(value, 1, 150, compact=True, sort_dicts=False).splitlines()), ")"]


def _kinds_in(value: object) -> Iterator[str]:
    """The kinds of the tensors that a call's recipes describe."""
    if isinstance(value, SimpleNamespace):
        yield from [value.kind] if hasattr(value, "kind") else _kinds_in(vars(value))
    elif isinstance(value, dict | list | tuple):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _kinds_in(entry)
