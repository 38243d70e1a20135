"""An area whose sides each answer with a dict of plain Python values for every rank."""

import abc
import contextlib
from collections.abc import Callable, Sequence, Set
from types import SimpleNamespace
from typing import Any, TypeAlias

from refshard.defects import Failure
from refshard.defects.symptom import Observation, Replay
from refshard.errors import InputError, RefshardError, UnavailableError, UnsupportedError
from refshard.releases import Release
from refshard_sim.conformance.area import Area, Case
from refshard_sim.conformance.check import Check, Side
from refshard_sim.conformance.replay.state import fits
from refshard_sim.conformance.state.reproducer import reproducer

Answers: TypeAlias = list[dict[str, Any]]
"""For each rank, what it sees, by name."""


def attempt(call: Callable[[], Any]) -> Any:
    """The call's value, or `refused`."""
    try:
        return call()
    except (InputError, UnsupportedError):
        return "refused"


def _same_text(expected: object, actual: object) -> bool:
    """Unlike `==`, this tells 1 from True and 1.0, and sees the type and order of a dict."""
    return repr(expected) == repr(actual)


def _column(answers: Sequence[dict[str, Any]], name: str) -> list[Any]:
    return [answer.get(name) for answer in answers]


def _names(answers: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for answer in answers for name in answer))


class StateArea(Area[Case]):
    """Holds the model and torch to each answer that the meaning gives, and to each other on the rest."""

    metadata_names: frozenset[str] = frozenset()
    """The meaning's answers that describe data, and are not data."""
    isolated_names: frozenset[str] = frozenset()
    """Those that torch can get wrong without affecting any other answer."""
    refusal_pattern: str
    """What torch's deliberate errors say."""
    needs_folder = False

    @abc.abstractmethod
    def meaning(self, case: Case) -> Answers | None:
        """What is right in every release, or None if the case must be refused."""

    @abc.abstractmethod
    def model(self, case: Case, release: Release) -> Answers:
        """What the model answers."""

    @abc.abstractmethod
    def call(self, case: Case) -> tuple[str, SimpleNamespace]:
        """Torch's side, as a `module:function` of `bridge.state`, and its argument."""

    def replay(self, case: Case, release: Release) -> Replay:
        """Each rank's answers as torch's known defects make them, for the ledger's symptoms."""
        return Replay()

    def may_be_unsupported(self, case: Case) -> bool:
        """Whether a release may refuse the case by choice, though it has a meaning. Torch must then refuse it too."""
        return False

    def refusing_ranks(self, case: Case) -> Set[int] | None:
        """The ranks that a refusal must reach, if not all."""
        return None

    def incomparable(self, case: Case, release: Release) -> str | None:
        """Why torch's choices cannot be held to the model's here, even if its data is right."""
        return None

    def check(self, case: Case, check: Check) -> None:
        if check.device != "cpu":
            raise UnavailableError(f"area {self.name} builds its tensors on the CPU only")
        meaning, ours = self.meaning(case), None
        try:
            ours = self.model(case, check.release)
        except RefshardError as refusal:
            if meaning is None or (isinstance(refusal, UnsupportedError) and self.may_be_unsupported(case)):
                # A known defect can strike before torch gets as far as its refusal.
                replay = self.replay(case, check.release) if meaning and check.defects else Replay()
                with check.observing(Observation(case, replay=replay)):
                    self._on_torch(case, check, refusal)
                return
            check.fail(Side.MODEL, Failure.ERROR, f"the model refuses valid input: {refusal}")
        if meaning is None:
            check.fail(Side.MODEL, Failure.NO_REFUSAL, "the model accepts input that has no meaning")
        if meaning is None or ours is None:
            return
        self._hold(case, check, Side.MODEL, meaning, ours, Replay())
        replay = self.replay(case, check.release) if check.defects else Replay()
        with check.observing(Observation(case, replay=replay)):
            theirs = self._on_torch(case, check, None)
        if theirs is None or self._hold(case, check, Side.TORCH, meaning, theirs, replay) - self.isolated_names:
            return
        if reason := self.incomparable(case, check.release):
            check.unchecked.add(reason)
            return
        for name in [name for name in _names(ours + theirs) if name not in _names(meaning)]:
            check.compare(
                Side.BEHAVIOUR, Failure.WRONG_PLAN, name, _column(ours, name), _column(theirs, name), _same_text
            )

    def _on_torch(self, case: Case, check: Check, refusal: RefshardError | None) -> Answers | None:
        name, call = self.call(case)
        with check.shared_folder() if self.needs_folder else contextlib.nullcontext() as folder:
            arguments = (call, folder) if self.needs_folder else (call,)
            return check.on_ranks(
                f"bridge.state.{name}",
                *arguments,
                refusal=refusal,
                saying=self.refusal_pattern,
                refusing_ranks=self.refusing_ranks(case),
            )

    def _hold(
        self, case: Case, check: Check, side: Side, meaning: Answers, answers: Answers, replay: Replay
    ) -> set[str]:
        """The names of the answers that break the meaning."""
        wrong = set()
        for name in _names(meaning):
            failure = Failure.WRONG_METADATA if name in self.metadata_names else Failure.WRONG_DATA
            columns = _column(meaning, name), _column(answers, name)
            predicted = Replay(_column(replay.values, name) if name in _names(replay.values) else ())
            with check.observing(Observation(case, same=fits, replay=predicted)):
                if not check.compare(side, failure, f"{side}'s {name}", *columns, _same_text):
                    wrong.add(name)
        return wrong

    def script(self, case: Case, release: Release) -> str:
        answers = self.meaning(case)
        if answers is not None and not self.incomparable(case, release):
            ours = attempt(lambda: self.model(case, release))
            answers = None if ours == "refused" else [chosen | right for chosen, right in zip(ours, answers)]
        return reproducer(self.world_size(case), *self.call(case), self.needs_folder, answers)
