"""`refshard record`: the record of a real job, for `refshard compare`."""

from pathlib import Path
from typing import Annotated

import typer

from refshard.cli.options import ModuleFlag, ScriptArgument, ScriptArguments, StepsOption
from refshard.cli.output import require_simulator
from refshard.training.runs import DEFAULT_STEPS

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def command(
    script: ScriptArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where each rank writes its own folder.")],
    args: ScriptArguments = None,
    steps: StepsOption = DEFAULT_STEPS,
    module: ModuleFlag = False,
    jitter: Annotated[
        bool, typer.Option("--jitter", help="Disturb every sum's rounding, to make a record for compare --noise.")
    ] = False,
) -> None:
    """Record the first steps of a real job: torchrun ... -m refshard record --out DIR SCRIPT [ARGS]...

    With --jitter, what the script writes is thrown away.

    Options go before SCRIPT. Compare two records with: refshard compare DIR_A DIR_B
    """
    require_simulator("record")
    from refshard_sim.watch.record import record_script

    record_script(script, args or (), out, steps, module, jitter)
