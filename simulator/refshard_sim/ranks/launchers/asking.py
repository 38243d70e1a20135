"""Having a launcher read a line. Its code runs in a fork that has torch already, on a host with stand-in GPUs."""

import io
import os
import sys
from typing import NoReturn

from refshard.errors import InputError, RefshardError, UnavailableError
from refshard_sim.ranks.launchers.launch import Hosts, Launch
from refshard_sim.ranks.launchers.line import LAUNCHERS, Command
from refshard_sim.ranks.script import Job, LauncherLink, run_job


def ask(command: Command, hosts: Hosts) -> Launch:
    """What the command's launcher would start. It starts nothing, and reaches no host."""
    job = Job(__name__, module=True, wrapper=f"{__name__}:answer", options=(command, hosts), env=command.env)
    printed = io.StringIO()
    result = run_job(job, output=printed)
    if result.interrupted:
        raise KeyboardInterrupt
    name = command.program.removeprefix("-m ")
    match result.messages[0]:
        case [Launch() as launch]:
            return launch
        case [RefshardError() as error]:
            raise error
        case [str(reason)]:
            # A parser prints its usage, and then its reason.
            said = reason or printed.getvalue().strip().rpartition("\n")[2].rpartition("error: ")[2]
            raise InputError(f"{name} refuses the line: {said}")
    raise UnavailableError(f"{name} could not read the line.\n{result.describe_failures()}")


def answer(link: LauncherLink, question: tuple[Command, Hosts]) -> NoReturn:
    """A job's wrapper, which ends it before any script runs."""
    link.send(read_here(*question))
    link.stop()


def read_here(command: Command, hosts: Hosts) -> Launch | RefshardError | str:
    """The launcher's reading of the line, or why it has none. This leaves the process unfit for other work."""
    launcher = LAUNCHERS[command.program]
    os.environ.update(command.env)  # The stand-in has hidden the GPUs that the line names.
    try:
        return launcher.read(command.program, command.args, hosts)
    except RefshardError as error:
        return error
    except SystemExit as stop:
        return "" if stop.code else "it only prints its help."
    except ImportError as error:
        return UnavailableError(
            f"The line needs {launcher.package}, which {sys.executable} cannot import: {error}. Install it there, or "
            "install refshard where the line runs."
        )
    except Exception as error:
        return f"{type(error).__name__}: {error}"
