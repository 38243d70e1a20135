"""The `refshard` command. Each subcommand's module loads only when it is asked for, to keep start-up short."""

import atexit
import gc
import importlib
import sys
from collections.abc import Sequence

import typer

from refshard.errors import RefshardError
from refshard.text import printable

# Each is a module of this package with a `command`: a function, or a Typer app of further subcommands.
_COMMANDS = ("layout", "redistribute", "reads", "op", "conform", "defects", "run", "ckpt", "calibrate")


def build_app(names: Sequence[str] = _COMMANDS) -> typer.Typer:
    """The Typer app with the named subcommands."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in names:
        module = importlib.import_module(f"refshard.cli.{name}")
        if isinstance(module.command, typer.Typer):
            app.add_typer(module.command, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"refshard {version('refshard')}")
        raise typer.Exit


def _root(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """A reference model of PyTorch's sharding, and a check of real torch against it.

    Exit status: 0 for nothing found, 1 for a finding, 2 for bad input or something that cannot run here.
    """


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with its status."""
    atexit.register(gc.freeze)  # Collecting every module's objects at exit takes a quarter of a short command.
    arguments = list(sys.argv[1:] if argv is None else argv)
    app = build_app([name for name in _COMMANDS if [name] == arguments[:1]] or _COMMANDS)
    try:
        app(arguments, prog_name="refshard")
    except (RefshardError, OSError) as error:
        lines = f"refshard: {error}".split("\n")
        print("\n".join(map(printable, lines)), file=sys.stderr)
        sys.exit(2)
