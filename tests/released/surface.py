"""What a program can rely on, described as plain data, and what one description has lost of another."""

import contextlib
import dis
import importlib
import inspect
import io
import json
import shlex
import subprocess
import sys
from unittest.mock import Mock

import typer.main

from refshard.cli.main import build_app, main
from refshard_sim.testing import plugin

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def resolve(path):
    """As `from parent import name` does, this takes a function before a module of the same name."""
    parent, _, name = path.rpartition(".")
    found = getattr(resolve(parent), name, None) if parent else None
    return importlib.import_module(path) if found is None else found


def describe_path(path):
    """The parameters of a function or a class, and the bases of an exception. None if the path leads nowhere."""
    try:
        value = resolve(path)
    except ImportError:
        return None
    if inspect.isclass(value) and issubclass(value, BaseException):
        return {"caught_as": [base.__name__ for base in value.__mro__[1:-1]]}
    return _describe_call(value)


def describe_samples(program, members):
    """Run a program, and describe the given members of each expression's value."""
    namespace = {}
    exec(program, namespace)
    return {expression: describe_members(eval(expression, namespace), names) for expression, names in members.items()}


def describe_members(owner, names):
    """Those of the names that an object or a class has, with the parameters of each method."""
    present = {*dir(owner), *_set_by_init(owner)}
    return {
        name: {} if name.startswith("__") else _describe_call(getattr(owner, name, None))
        for name in names
        if name in present
    }


def _set_by_init(owner):
    if not (inspect.isclass(owner) and inspect.isfunction(owner.__init__)):
        return []
    return [step.argval for step in dis.get_instructions(owner.__init__) if step.opname == "STORE_ATTR"]


def _describe_call(value):
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return {}
    parameters = inspect.signature(value).parameters.values()
    return {"parameters": [f"{one.kind.name} {one.name} {_default(one.default)}".strip() for one in parameters]}


def _default(value):
    """Nothing for a required parameter, and `...` for a default that is no plain number or text."""
    if value is inspect.Parameter.empty:
        return ""
    return repr(value) if type(value) in (bool, int, float, str) else "..."


def split_parameter(parameter):
    """Its kind, name and default."""
    return (*parameter.split(" ", 2), "")[:3]


def reachable_as_attributes(paths):
    """Those of the model's paths that a program can follow from `import refshard`, without importing them."""
    program = """
import functools, sys, refshard
for path in sys.argv[1:]:
    if functools.reduce(lambda owner, name: getattr(owner, name, None), path.split(".")[1:], refshard) is not None:
        print(path)
"""
    return subprocess.check_output([sys.executable, "-c", program, *paths], text=True).split()


def describe_commands():
    """Each command's flags and arguments."""
    commands, pending = {}, [("refshard", typer.main.get_command(build_app()))]
    while pending:
        name, command = pending.pop()
        pending += [(f"{name} {word}", child) for word, child in getattr(command, "commands", {}).items()]
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        commands[name] = {f"argument {at}": _traits(argument) for at, argument in enumerate(arguments, 1)}
        for option in (parameter for parameter in command.params if parameter.param_type_name == "option"):
            commands[name] |= dict.fromkeys((*option.opts, *option.secondary_opts), _traits(option))
    return commands | {"pytest": _pytest_options()}


def _pytest_options():
    parser = Mock()
    plugin.pytest_addoption(parser)
    calls = [*parser.getgroup.return_value.addoption.call_args_list, *parser.addini.call_args_list]
    return {call.args[0]: ["optional"] for call in calls}


def _traits(parameter):
    traits = ["switch" if getattr(parameter, "is_flag", False) else "value"]
    if not parameter.required:
        traits.append("optional")
    if parameter.multiple or parameter.nargs < 0:
        traits.append("repeats")
    return traits


def run_for_json(command):
    """The exit status of `refshard COMMAND`, and the document that it prints."""
    stdout, status = io.StringIO(), 0
    with contextlib.redirect_stdout(stdout):
        try:
            main(shlex.split(command))
        except SystemExit as exit:
            status = exit.code
    assert stdout.getvalue(), f"`refshard {command}` printed nothing"
    return status, json.loads(stdout.getvalue())


def keys_of(document, prefix=""):
    """Every key, as a path such as `steps[].action`. Any one key also stands as `*`, since some keys are data."""
    if isinstance(document, list):
        return {key for item in document for key in keys_of(item, f"{prefix}[]")}
    keys = set()
    for name, value in document.items() if isinstance(document, dict) else ():
        for path in (f"{prefix}.{name}".lstrip("."), f"{prefix}.*".lstrip(".")):
            keys |= {path, *keys_of(value, path)}
    return keys


def lost(released, current, where=""):
    """What `current` lacks of the description `released`, in words. Additions are free."""
    if current is None:
        return [f"{where} is gone"]
    if isinstance(released, list):
        if where.endswith(" parameters"):
            return [f"{where}: {problem}" for problem in _broken_calls(released, current)]
        return [f"{where} lacks {item}" for item in released if item not in current]
    return [loss for key, value in released.items() for loss in lost(value, current.get(key), f"{where} {key}".strip())]


def _broken_calls(released, current):
    """The ways in which a call that was valid now fails, or means something else."""
    before, after = (list(map(split_parameter, side)) for side in (released, current))
    by_name = {name: (at, kind, default) for at, (kind, name, default) in enumerate(after)}
    for at, (kind, name, default) in enumerate(before):
        if kind.startswith("VAR_"):
            if kind not in (now_kind for now_kind, _, _ in after):
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        else:
            now_at, now_kind, now_default = by_name[name]
            if now_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind in _POSITIONAL and now_at != at):
                yield f"{name} has moved"
            if default and not now_default:
                yield f"{name} has lost its default"
            elif default not in ("", "...", now_default):
                yield f"{name} no longer defaults to {default}"
    for kind, name, default in after:
        if not default and not kind.startswith("VAR_") and name not in (old_name for _, old_name, _ in before):
            yield f"{name} is new, and has no default"
