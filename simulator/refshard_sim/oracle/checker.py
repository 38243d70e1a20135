"""The oracle's front door: records of every rank go in, and a report comes out."""

import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import torch

from refshard.defects import get_defect
from refshard.errors import UnavailableError, as_own_fault, own_faults
from refshard.text import format_ranks
from refshard_sim.capture.races.records import Exchange, Hazard
from refshard_sim.capture.records import Alert, CheckpointUse, Collective, End, Operation, Record
from refshard_sim.capture.sink import read_records
from refshard_sim.oracle.checkpoints import check_checkpoint
from refshard_sim.oracle.collectives import OpenCollectives
from refshard_sim.oracle.judge import Judge
from refshard_sim.oracle.order import Order
from refshard_sim.oracle.pairing import Pairing
from refshard_sim.oracle.report import Finding, Report
from refshard_sim.ranks.sites import Site


class Checker:
    """Takes each rank's records in that rank's order, and counts them in `report`."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.judge = Judge(report)
        self.pairing = Pairing(self.judge.check, self.judge.note_unpaired)
        self.collectives = OpenCollectives(report)
        self.order = Order()
        self.serials = [0] * report.nproc
        """The highest serial that has come from each rank."""
        self.ends: dict[int, End] = {}
        self._received: Counter[int] = Counter()
        self._checkpoint_findings: dict[object, Finding] = {}

    def add(self, rank: int, record: Record) -> bool:
        """Take a record. Returns whether it is a collective that the rank may now issue."""
        self.serials[rank] = max(self.serials[rank], record.serial)
        if isinstance(record, End):
            self.ends[rank] = record
            return False
        self._received[rank] += 1
        try:
            return self._take(rank, record)
        except Exception as error:
            subject = record.operation if isinstance(record, Alert) else record
            raise as_own_fault(error, f"while checking {subject.name} at {subject.site}") from None

    def _take(self, rank: int, record: Operation | Collective | Alert | CheckpointUse | Hazard | Exchange) -> bool:
        if isinstance(record, Collective):
            return self.collectives.admit(rank, record)
        if isinstance(record, Operation):
            self.pairing.add(rank, record)
        elif isinstance(record, Hazard | Exchange):
            self.order.add(rank, record)
        elif isinstance(record, Alert):
            self.judge.note_alert(rank, record)
        elif found := check_checkpoint(record, self.report):
            self._checkpoint_findings.setdefault((found.kind, found.site.own_frame), found)
        return False

    @property
    def findings(self) -> list[Finding]:
        """What has been found so far, but for collectives that are still open."""
        found = self.judge.findings, self._checkpoint_findings, self.order.findings
        return [*(finding for by_key in found for finding in by_key.values()), *self.collectives.reordered]

    def finish(self, finished: Collection[int], was_cut_short: bool = False) -> list[Finding]:
        """All findings, once no more records will come. `finished` are the ranks that ran to their end."""
        if was_cut_short:
            reason = "the run was stopped"
            self.pairing.finish(lambda _, record: self.report.note_unchecked(record.category, reason, record.site))
        else:
            self.pairing.finish(self.judge.note_unpaired)
        return [*self.findings, *self.collectives.findings(finished)]

    def conclude(self, findings: Iterable[Finding], finished: Collection[int], most: int | None = None) -> None:
        """Put the earliest `most` findings in the report. With none, all records of `finished` must have come."""
        ordered = sorted(findings, key=lambda finding: finding.order)
        self.report.findings = [_with_forward(finding) for finding in ordered[:most]]
        self.report.met = list(map(get_defect, sorted({name for end in self.ends.values() for name in end.met})))
        lost = [rank for rank in finished if rank not in self.ends or self.ends[rank].records != self._received[rank]]
        self.report.finished = len(finished) == self.report.nproc and not lost
        if lost and not ordered:
            raise UnavailableError(
                f"There is no verdict: {format_ranks(lost)} ended before sending all records, so the last ops were not "
                "checked. That happens when a process calls exec, or exits from native code."
            )


def _with_forward(finding: Finding) -> Finding:
    if not finding.site.forward:
        return finding
    message = f"in the backward pass of {Site(finding.site.forward)}, {finding.message}"
    return dataclasses.replace(finding, message=message)


def check_files(paths: Sequence[str | os.PathLike[str]]) -> Report:
    """Judge the files that a `FileSink` wrote on each rank, given in rank order."""
    checker = Checker(Report(str(torch.__version__), len(paths)))
    for records in itertools.zip_longest(*map(read_records, paths)):
        for rank, record in enumerate(records):
            if record is not None:
                checker.add(rank, record)
    ranks = range(len(paths))
    with own_faults("while concluding"):
        ended = [rank for rank, end in checker.ends.items() if not end.raised]
        checker.conclude(checker.finish(ended, was_cut_short=len(ended) < len(ranks)), ranks)
    checker.report.finished &= len(ended) == len(ranks)
    return checker.report
