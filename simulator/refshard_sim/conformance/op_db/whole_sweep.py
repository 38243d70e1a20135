"""Every op of the database, with each op's verdict saved as soon as it is known."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from refshard.atomic_write import write_text_atomically
from refshard.defects.aten.verdicts import FORMAT_VERSION, OpVerdict
from refshard.releases import Release
from refshard_sim.conformance.areas.op_db import AREA
from refshard_sim.conformance.check import Check
from refshard_sim.conformance.op_db.checking import ask, check_screened
from refshard_sim.conformance.op_db.sample import WORLD_SIZES
from refshard_sim.conformance.op_db.trial import CallStatus, CallTrial, enter, explaining_defects
from refshard_sim.conformance.report import Divergence
from refshard_sim.conformance.shrinking import Shrinker
from refshard_sim.conformance.worlds import Worlds

# How torch refuses an op whatever its placements: it has no rule, or its shape depends on its values.
_NO_RULE = re.compile(r"NotImplementedError|\w+: aten\.[\w.]+\n")


def verdict_of(name: str, trials: Sequence[CallTrial] | str, release: Release) -> OpVerdict:
    """An op's tallies, from its trials or from the reason that it has none."""
    if isinstance(trials, str):
        return OpVerdict(name, reason=trials)
    statuses: dict[str, set[CallStatus]] = defaultdict(set)
    for trial in trials:
        statuses[trial.call.family].add(trial.status)
    refused = [trial for trial in trials if statuses[trial.call.family] == {CallStatus.UNSUPPORTED}]
    no_rule = {
        trial.call.family for trial in refused if _NO_RULE.match(trial.message) and "out" not in trial.call.arguments
    }
    counts = Counter(trial.status for trial in trials)
    explanations = [explaining_defects(trial, release) for trial in trials if trial.status is CallStatus.FAILS]
    reasons = Counter(trial.message for trial in trials if trial.status is CallStatus.UNCHECKED)
    return OpVerdict(
        name,
        aten=tuple(sorted(statuses)),
        agree=counts[CallStatus.AGREES],
        unsupported=counts[CallStatus.UNSUPPORTED],
        unchecked=counts[CallStatus.UNCHECKED],
        known=sum(map(bool, explanations)),
        unexplained=explanations.count(()),
        defects=tuple(sorted({entry.id for entries in explanations for entry in entries})),
        no_rule=tuple(sorted(family for family in no_rule if not family.endswith("_"))),
        reason=reasons.most_common(1)[0][0] if reasons else "",
    )


def divergence_of(trial: CallTrial, worlds: Worlds, release: Release) -> Divergence:
    """An unexplained failure, shrunk on real ranks."""
    check = Check(worlds, trial.call.mesh.size, release, ())
    enter(trial, check)
    shrinker = Shrinker(AREA, trial.call, check)
    shrinker.try_simpler()
    return shrinker.divergence()


@dataclass(frozen=True)
class WholeSweep:
    """Keeps its results in a folder of their own under `results`, so sweeps with other settings do not mix."""

    results: Path
    release: Release
    seed: int = 0
    rounds: int = 1
    cases: int | None = None
    """Cases for each op, in place of rounds."""

    @property
    def folder(self) -> Path:
        depth = f"cases-{self.cases}" if self.cases else f"rounds-{self.rounds}"
        return self.results / f"torch-{version('torch')}-seed-{self.seed}-{depth}"

    def saved(self, name: str) -> OpVerdict | None:
        path = self.folder / f"{name}.json"
        document = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        return OpVerdict.from_json(document["op"]) if document.get("version") == FORMAT_VERSION else None

    def save(self, verdict: OpVerdict) -> None:
        """Write an op's verdict. The file appears whole or not at all, so a sweep may be stopped at any time."""
        self.folder.mkdir(parents=True, exist_ok=True)
        document = {"version": FORMAT_VERSION, "torch": version("torch"), "op": verdict.to_json()}
        write_text_atomically(self.folder / f"{verdict.name}.json", json.dumps(document))

    def check(self, name: str, worlds: Worlds) -> OpVerdict:
        """An op's verdict. One that was saved stands, unless it diverged: the ledger may have grown since."""
        if (saved := self.saved(name)) and not saved.unexplained:
            return saved
        plan = "first_cases" if self.cases else "rounds_of"
        cases = ask(
            worlds, f"conformance.op_db.planning:{plan}", name, self.seed, WORLD_SIZES, self.cases or self.rounds
        )
        trials = cases if isinstance(cases, str) else check_screened(worlds, cases)
        verdict = verdict_of(name, trials, self.release)
        if verdict.unexplained:
            self._write_reproducers([trial for trial in trials if isinstance(trial, CallTrial)], worlds)
        self.save(verdict)
        return verdict

    def _write_reproducers(self, trials: list[CallTrial], worlds: Worlds) -> None:
        """One for each aten op and kind of finding, whichever ops of the database call it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for trial in trials:
            path = self.folder / f"repro_{trial.call.family}_{trial.kind.replace('-', '_')}.py"
            if trial.status is CallStatus.FAILS and not explaining_defects(trial, self.release) and not path.exists():
                path.write_text(divergence_of(trial, worlds, self.release).script, encoding="utf-8")
