"""Seeing calls through, from the process that has no torch."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from refshard.cases.aten import AtenCall
from refshard.errors import CheckerError, UnavailableError
from refshard_sim.conformance.check import CASE_SECONDS
from refshard_sim.conformance.op_db.trial import CallStatus, CallTrial, Case, Spinning, TorchError
from refshard_sim.conformance.worlds import Worlds
from refshard_sim.ranks import Outcome
from refshard_sim.ranks.outcome import describe_failures

_TORCH_SIDE = "conformance.op_db.torch_side"
_HELPER_SECONDS = 900.0
_CONFIRMATIONS = 2


def _ask_helper(worlds: Worlds, name: str, *arguments: object) -> Outcome:
    """Call a function on the helper: the one rank of a world of 1, which reads the database and judges."""
    return worlds.run(1, name if ":" in name else f"{_TORCH_SIDE}:{name}", arguments, _HELPER_SECONDS)


def _raise_own_faults(outcome: Outcome, place: str) -> None:
    for failure in outcome.failures:
        if failure.error_type == UnavailableError.__name__:
            raise UnavailableError(failure.message)
        if failure.kind == "error" and failure.error_type not in (TorchError.__name__, Spinning.__name__):
            raise CheckerError(place, failure.traceback)


def ask(worlds: Worlds, name: str, *arguments: object) -> Any:
    """What a function of `torch_side`, or another `module:function`, returns."""
    outcome = _ask_helper(worlds, name, *arguments)
    _raise_own_faults(outcome, name)
    return outcome.unwrap()[0]


def check_on_ranks(worlds: Worlds, call: AtenCall) -> CallTrial:
    """Make one call on real Gloo ranks, and judge it."""
    outcome = worlds.run(call.mesh.size, f"{_TORCH_SIDE}:record_on_rank", (call,), CASE_SECONDS)
    _raise_own_faults(outcome, repr(call))
    kinds = ["hang" if failure.error_type == Spinning.__name__ else failure.kind for failure in outcome.failures]
    if kinds == ["error"] * call.mesh.size:
        return CallTrial(call, CallStatus.UNSUPPORTED, message=outcome.failures[0].message)
    if kinds:
        kind = "crash" if "crash" in kinds else "hang" if set(kinds) == {"hang"} else "error"
        trial: CallTrial = ask(worlds, "judge_failure", call, outcome.values, kind, describe_failures(outcome.failures))
    else:
        trial = ask(worlds, "judge", call, outcome.values)
    return trial


def check_screened(worlds: Worlds, cases: Sequence[Case]) -> list[CallTrial]:
    """Check many calls in one process. Real ranks get those that it cannot run, and confirm each kind of failure."""
    calls = [case for case in cases if isinstance(case, AtenCall)]
    # A kernel may crash on a shard, and then the ranks show which.
    outcome = _ask_helper(worlds, "screen", calls)
    _raise_own_faults(outcome, "the screening of calls")
    crashed = any(failure.kind == "crash" for failure in outcome.failures)
    trials = [case for case in cases if isinstance(case, CallTrial)]
    confirmed: Counter[tuple[str, str]] = Counter()
    for call, trial in zip(calls, [None] * len(calls) if crashed else outcome.unwrap()[0]):
        if trial is None or (trial.status is CallStatus.FAILS and confirmed[call.op, trial.kind] < _CONFIRMATIONS):
            trial = check_on_ranks(worlds, call)
            confirmed[call.op, trial.kind] += 1
        trials.append(trial)
    return trials
