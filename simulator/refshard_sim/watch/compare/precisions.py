"""One report from two precisions. Float32 shows the algebra sharply, and the script's own shows what it loses."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TextIO

from refshard.dtypes import as_dtype
from refshard.errors import UnavailableError
from refshard.training.comparison import Caution, Comparison
from refshard.training.wording import format_share
from refshard_sim.capture.training.settings import Fact
from refshard_sim.ranks.script import Job, warm_up
from refshard_sim.watch.compare.launching import RunStarter
from refshard_sim.watch.compare.one_precision import PrecisionResult, compare_once
from refshard_sim.watch.compare.planner import ReferenceFailsError
from refshard_sim.watch.compare.request import Request
from refshard_sim.watch.compare.resuming import resume_once

_WIDENED = "The script ran with its 16-bit floats widened to float32, so that their rounding hides nothing."


def compare_jobs(launcher: RunStarter, request: Request, output: TextIO | None = None) -> Comparison:
    threading.Thread(target=_warm_up_in_turn, args=(request.reference, request.candidate), daemon=True).start()
    if request.precision == "both":
        comparison = _in_both(launcher, request, output)
    else:
        launcher = replace(launcher, is_wide=request.precision == "wide")
        comparison = _once(launcher, request, output).comparison
        if launcher.has_seen(Fact.WIDENED):
            comparison = _with_note(comparison, f"{_WIDENED} It did not run in its own precision.")
    return comparison.strictly() if request.strict else comparison


def _warm_up_in_turn(*jobs: Job) -> None:
    """Start the fork servers, no more at once than there are cores, so that the first run can soon begin."""
    cores = os.cpu_count() or 1
    with contextlib.suppress(UnavailableError):  # The run that needs a lost server starts it again, or says why not.
        for job in jobs:
            for count in range(min(cores, job.nproc), job.nproc + 1):
                servers = warm_up(count, job.env)
                if count >= cores:
                    servers[-1].preload([])


def _load_narrow_floats(*jobs: Job) -> None:
    """Import ml_dtypes in the judge and the fork servers side by side. It takes a second, which each rank saves."""
    servers = {server for job in jobs for server in warm_up(job.nproc, job.env)}
    with ThreadPoolExecutor(len(servers)) as threads:
        loaded = threads.map(lambda server: server.preload(["ml_dtypes"]), servers)
        as_dtype("bfloat16")
        list(loaded)


def _once(launcher: RunStarter, request: Request, output: TextIO | None = None) -> PrecisionResult:
    if not launcher.is_wide:
        _load_narrow_floats(request.reference, request.candidate)
    return (resume_once if request.resume else compare_once)(launcher, request, output)


def _in_both(launcher: RunStarter, request: Request, output: TextIO | None) -> Comparison:
    widened, native = replace(launcher, is_wide=True), replace(launcher, prefix="native-")
    try:
        wide = _once(widened, request, output)
    except ReferenceFailsError as error:
        if not widened.has_seen(Fact.WIDENED):
            raise
        return _unwidened(_once(native, request, output), error.failure_text)
    if not widened.has_seen(Fact.WIDENED):
        return wide.comparison
    if wide.comparison.findings and not wide.failure:
        return _with_note(wide.comparison, _WIDENED)
    widened.discard_all()
    if wide.failure:
        own = _once(native, request, output)
        return own.comparison if own.failure else _unwidened(own, wide.failure.text)
    is_repeatable = not wide.comparison.inconclusive
    learnt = replace(request, steps=wide.steps, hints=wide.hints, is_repeatable=is_repeatable)
    return _joined(wide.comparison, _once(native, learnt).comparison)


def _unwidened(own: PrecisionResult, why: str) -> Comparison:
    message = (
        "The script fails with its 16-bit floats widened to float32, so it was judged in its own precision only, where "
        f"an error of several percent can pass.\n{why}"
    )
    return replace(own.comparison, warnings=[Caution("not-widened", message), *own.comparison.warnings])


def _joined(wide: Comparison, own: Comparison) -> Comparison:
    """One report from both precisions, given that the widened runs have no finding."""
    if own.findings:
        agrees = "With its 16-bit floats widened to float32 the runs agree, so this comes of the script's precision."
        return own if wide.inconclusive else _with_note(own, agrees)
    if wide.inconclusive:
        return _with_note(wide, _WIDENED)
    if own.inconclusive:
        message = (
            f"in the script's own precision, {own.inconclusive}\nWith its 16-bit floats widened to float32 the runs "
            "agree. To judge only that, pass --precision wide."
        )
        return replace(own, inconclusive=message)
    within = f", where an error of {format_share(own.resolution.typical)} would show" if own.resolution else ""
    known = {warning.kind for warning in wide.warnings}
    warnings = [*wide.warnings, *(warning for warning in own.warnings if warning.kind not in known)]
    return _with_note(replace(wide, warnings=warnings), f"{_WIDENED} The runs also agree in its own precision{within}.")


def _with_note(comparison: Comparison, note: str) -> Comparison:
    return replace(comparison, notes=[note, *comparison.notes])
