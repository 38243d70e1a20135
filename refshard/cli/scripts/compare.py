"""`refshard compare`: does my parallel training compute what one rank computes, and where does it first differ?"""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from refshard.atomic_write import write_text_atomically
from refshard.cli.options import (
    ModuleFlag,
    NnodesOption,
    NprocOption,
    NprocPerNodeOption,
    RankDeviceOption,
    ScriptArguments,
    TimeoutOption,
    count_ranks,
)
from refshard.cli.output import (
    JsonFlag,
    interruptible,
    print_json,
    reader_may_leave,
    require_folder_for,
    require_simulator,
)
from refshard.errors import InputError
from refshard.render.comparison_page import draw_comparison
from refshard.text import printable, quoted
from refshard.training import Comparison, compare_records
from refshard.training.wording import describe

# Everything after the script's name is the script's, as with torchrun.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_FOR_RECORDS = ("script", "args", "steps", "strict", "hints", "noise", "html", "as_json")


def command(
    context: typer.Context,
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A script, a launch line, or the first of two records.")
    ],
    args: ScriptArguments = None,
    nproc: NprocOption = None,
    nproc_per_node: NprocPerNodeOption = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Optimizer steps to compare.  [default: 20, or fewer if large]")
    ] = None,
    reference_args: Annotated[
        str | None, typer.Option(metavar="ARGS", help="The reference's arguments, quoted, in place of the script's.")
    ] = None,
    reference_set: Annotated[
        list[str] | None, typer.Option(metavar="ARG", help="Change or add one for the reference: '--tp 1'. Repeatable.")
    ] = None,
    reference_drop: Annotated[
        list[str] | None, typer.Option(metavar="ARG", help="Remove one for the reference: --fsdp. Repeatable.")
    ] = None,
    reference_env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable for the reference alone. Repeatable.")
    ] = None,
    reference_nproc: Annotated[int, typer.Option(metavar="N", help="How many ranks the reference has.")] = 1,
    reference_script: Annotated[
        str | None, typer.Option(metavar="SCRIPT", help="Another program as reference.")
    ] = None,
    candidate_env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable for the candidate alone. Repeatable.")
    ] = None,
    candidate_nproc: Annotated[
        int | None, typer.Option(metavar="N", help="Run a launch line on this many ranks, in place of its own.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Interrupt the script once it has saved, and hold it to itself.")
    ] = False,
    resume_args: Annotated[
        str | None, typer.Option(metavar="ARGS", help="Arguments, quoted, that are added to make it resume.")
    ] = None,
    resume_nproc: Annotated[int | None, typer.Option(metavar="N", help="Resume on another number of ranks.")] = None,
    same_data: Annotated[
        bool, typer.Option(help="Feed the reference what the ranks saw, where its own samples differ.")
    ] = True,
    precision: Annotated[
        str, typer.Option(metavar="both|wide|native", help="Run with 16-bit floats widened, as written, or both.")
    ] = "both",
    hints: Annotated[Path | None, typer.Option(metavar="FILE", help="How plain tensors are cut, as JSON.")] = None,
    noise: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="For two records: the first again, recorded with --jitter.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Make a finding of each warning.")] = False,
    module: ModuleFlag = False,
    nnodes: NnodesOption = None,
    device: RankDeviceOption = None,
    timeout: TimeoutOption = 120,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with every tensor's error.")] = None,
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save each run's files and record in this new folder.")
    ] = None,
    chdir: Annotated[Path | None, typer.Option("--chdir", "-C", metavar="DIR", help="Start in this folder.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run an unchanged torchrun script on N ranks and on one, and report where the two first differ.

    Options go before SCRIPT, which may be a torchrun, accelerate launch, deepspeed or python line. The script's own
    output goes to standard error. Given two folders that `refshard record` wrote, it compares those, with no torch.
    """
    if chdir:
        context.with_resource(contextlib.chdir(chdir))
    if not module and _are_records(script, args or []):
        given = _options_for_records(context, [script, *(args or ())])
        html, as_json = given.get("html") and Path(given["html"]), given.get("as_json", False)
        require_folder_for(html)
        options = {name: given[name] for name in ("noise", "hints", "steps", "strict") if name in given}
        comparison = compare_records(script, given["args"][0], **options)
    else:
        if noise:
            raise InputError("--noise is for two records. A script's noise is measured by running it.")
        require_folder_for(html)
        require_simulator("compare")
        from refshard_sim.watch import compare_script
        from refshard_sim.watch.compare.arguments import split_words

        with interruptible():
            comparison = compare_script(
                script,
                args or (),
                nproc=count_ranks(nproc, nproc_per_node, nnodes),
                steps=steps,
                reference_args=None if reference_args is None else split_words(reference_args, "--reference-args"),
                reference_set=reference_set or (),
                reference_drop=reference_drop or (),
                reference_nproc=reference_nproc,
                reference_script=reference_script,
                reference_env=_variables(reference_env, "--reference-env"),
                candidate_nproc=candidate_nproc,
                candidate_env=_variables(candidate_env, "--candidate-env"),
                resume=resume,
                resume_args=split_words(resume_args or "", "--resume-args"),
                resume_nproc=resume_nproc,
                same_data=same_data,
                precision=precision,
                hints=hints,
                strict=strict,
                module=module,
                nnodes=nnodes,
                device=device,
                timeout=timeout,
                output=sys.stderr,
                progress=sys.stderr,
                keep=keep,
            )
    _report(comparison, as_json, html)


def _are_records(first: str, others: list[str]) -> bool:
    """Whether the arguments name records. A project's folder of configs may well have a launcher's name."""
    if not os.path.isdir(first):
        return False
    if others and os.path.isdir(others[0]):
        return True
    with contextlib.suppress(ImportError):  # Records are compared without the simulator's packages too.
        from refshard_sim.ranks.launchers import names_a_program

        return not names_a_program(first)
    return True


def _options_for_records(context: typer.Context, words: list[str]) -> dict[str, Any]:
    """The options that were given. With no script to own them, they may also follow the folders."""
    later = context.command.make_context(context.info_name, [*words], context.parent, allow_interspersed_args=True)
    given = {
        name: value
        for parsed in (context, later)
        for name, value in parsed.params.items()
        if getattr(parsed.get_parameter_source(name), "name", None) == "COMMANDLINE"
    }
    if len(later.params["args"] or ()) != 1:
        raise InputError(f"{quoted(words[0])} is a folder. Give two records to compare, or the path of a script.")
    if misplaced := [name for name in given if name not in _FOR_RECORDS]:
        raise InputError(f"--{misplaced[0].replace('_', '-')} is for running a script, not for two records.")
    return given


def _variables(words: list[str] | None, option: str) -> dict[str, str]:
    variables = {}
    for word in words or ():
        name, equals, value = word.partition("=")
        if not equals or not name.isidentifier():
            raise InputError(f"Cannot read {option} {quoted(word)}. Give NAME=VALUE, as in TP_SIZE=1.")
        variables[name] = value
    return variables


def _report(comparison: Comparison, as_json: bool, html: Path | None) -> None:
    lines = [printable(part) for line in describe(comparison) for part in line.split("\n")]
    with reader_may_leave():
        if as_json:
            print_json(comparison.to_json())
        else:
            print("\n".join(lines))
        if as_json and comparison.exit_status == 2:
            print("refshard: " + "\n".join(filter(None, lines)), file=sys.stderr)
    if html:
        write_text_atomically(html, draw_comparison(comparison))
    raise typer.Exit(comparison.exit_status)
