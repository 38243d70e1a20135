"""Whether each model that the ranks save has the weights that they had trained by then.

A script may save an average, an older copy or a few converted tensors on purpose. So the ranks' files are asked only
for the weights that the reference's files have, from the same line or under the same name, in the same step.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from refshard.training.checks.saved_files import Files, SavedFault, ending, keys_of, meant_by
from refshard.training.checks.trained import Trained
from refshard.training.comparison import Caution, CheckOutcome, Parting, TrainingFinding
from refshard.training.measuring.measurements import Measurements
from refshard.training.records.saves import SAVES, Save, Written, saves_by_step
from refshard.training.records.schema import START
from refshard.training.wording import format_names, format_place

_Turn: TypeAlias = tuple[str, int]
"""A site, and how often the rank has saved the same keys there in the step, as in a loop over two models."""
_NOT_MEANT = "the reference's file does not have the trained weights either"
_WORDS = {
    "stale": "has stale values of",
    "missing": "lacks values of",
    "misplaced": "has misplaced values of",
}


def check_saved(measurements: Measurements) -> CheckOutcome:
    alignment, report = measurements.alignment, _Report()
    theirs, ours = saves_by_step(alignment.runs.reference), saves_by_step(alignment.runs.candidate)
    for step in sorted(theirs.keys() | ours.keys()):
        if START < step <= alignment.last_step and not report.faults:
            _check_step(Trained(alignment, step), theirs.get(step, []), ours.get(step, []), report)
    return CheckOutcome(tuple(report.faults), tuple(report.warnings.values()), tuple(report.notes()))


class _Report:
    def __init__(self) -> None:
        self.faults: list[TrainingFinding] = []
        self.warnings: dict[str, Caution] = {}
        self.right: list[Save] = []
        self.unchecked: dict[str, list[Save]] = defaultdict(list)
        """By the reason."""

    def notes(self) -> Iterator[str]:
        if self.right and not self.faults:
            yield f"Saved with trained weights, all of them right: {_listed(self.right)}."
        for why, saves in self.unchecked.items():
            yield f"Saved, and not checked: {_listed(saves)}: {why}."


def _listed(saves: Sequence[Save]) -> str:
    """Each line's first file, with the steps in which it saves."""
    by_site: dict[str, list[Save]] = defaultdict(list)
    for save in saves:
        by_site[save.site].append(save)
    told = []
    for own in by_site.values():
        steps = list(dict.fromkeys(str(save.step) for save in own))
        more = " and other files" if len({save.name for save in own}) > 1 else ""
        told.append(f"{_title(own[0])}{more} in step{'s' if len(steps) > 1 else ''} {format_names(steps)}")
    return "; ".join(told)


def _title(save: Save) -> str:
    return save.name + format_place(save.place)


def _check_step(trained: Trained, reference: list[Written], candidate: list[Written], report: _Report) -> None:
    theirs = _by_turn(reference)
    named = {file.save.name: turn for turn, files in theirs.items() for file in files if file.save.is_file}
    ours: dict[_Turn | None, list[Written]] = defaultdict(list)
    for turn, files in _by_turn(candidate).items():
        for file in files:
            ours[named.get(file.save.name, turn if turn in theirs else None)].append(file)
    unpaired = ours[None]
    for turn, files in theirs.items():
        meant, own = meant_by(trained, files), ours[turn]
        if meant and own:
            # The rest may come from lines that one rank never reaches, or be cut into other files.
            others = [
                file for file in candidate if file not in own and (file in ours[None] or file.save.site == turn[0])
            ]
            judged = _with_the_rest(Files(trained, meant, files, own), others)
            unpaired = [file for file in unpaired if file not in judged.beside]
            _judge(judged, report)
        elif meant and not ours[None]:
            _note_absence(trained, files[0].save, report)
        elif not meant:
            unread = (why for _, save in (*own, *files) if not save.tensors for why in save.unread.values())
            _note_models(trained, own, next(unread, _NOT_MEANT), report)
    _note_models(trained, unpaired, "the reference saves nothing there in that step", report)


def _by_turn(files: Sequence[Written]) -> dict[_Turn, list[Written]]:
    found: dict[_Turn, list[Written]] = defaultdict(list)
    earlier: dict[tuple[int, str], list[set[str]]] = defaultdict(list)
    for file in files:
        keys, before = keys_of(file), earlier[file.rank, file.save.site]
        found[file.save.site, sum(not keys.isdisjoint(other) for other in before)].append(file)
        before.append(keys)
    return dict(found)


def _with_the_rest(files: Files, others: Sequence[Written]) -> Files:
    """Add the step's other files, which may hold what these lack. Not if they are a whole checkpoint themselves."""
    if not (others and (files.wrong or any(files.missing()))):
        return files
    is_another = files.with_weights and not any(replace(files, candidate=others).missing())
    return files if is_another else replace(files, beside=others)


def _note_absence(trained: Trained, save: Save, report: _Report) -> None:
    """Report a save that only the reference makes. The ranks may save in other steps, or in a way not recorded."""
    record = trained.alignment.runs.candidate
    if any(record.channel(SAVES, Save)) or not _is_over(trained):
        report.unchecked["only the reference was seen to save it"].append(save)
    else:
        message = f"The reference saves the model as {_title(save)} in step {save.step}, and no rank was seen to save."
        report.warnings.setdefault(save.site, Caution("not-saved", message))


def _note_models(trained: Trained, files: Sequence[Written], why: str, report: _Report) -> None:
    """List as not checked those of the files that hold a model."""
    names = {ending(name) for whole in trained.alignment.wholes for name in whole.first.names} if files else set()
    for file in files:
        if "" in file.save.unread or any({ending(key), key.rpartition(".")[2]} & names for key in keys_of(file)):
            report.unchecked[file.save.unread.get("", why)].append(file.save)


def _judge(files: Files, report: _Report) -> None:
    save, step = [*files.with_weights, *files.candidate][0].save, files.trained.step
    faults, missing, doubts = files.wrong, list(files.missing()), files.doubts
    # A record ends as its rank next calls the model. Rank 0 may do so alone, to evaluate it, before all of them save.
    if missing and not (_is_over(files.trained) or any(file.rank == 0 for file in files.candidate)):
        doubts = [*doubts, "the record ends before every rank has had its turn to save"]
    if (earlier := _step_of_copy(files)) is not None:
        message = (
            f"In step {step}, {_title(save)} has all the weights of step {earlier}, and the reference's has those of "
            f"step {step}. If it is the best so far, the ranks choose it by another number than one rank does."
        )
        report.warnings.setdefault(save.site, Caution("saved-earlier", message))
        faults = []
    elif not (faults or missing):
        wholes = {whole for wholes in files.meant.values() for whole in wholes}
        is_of_training = any(whole.first.declared.is_optimized or whole.first.declared.is_spare for whole in wholes)
        (report.right if is_of_training else report.unchecked[_NOT_MEANT]).append(save)
    if missing and doubts:
        report.unchecked[doubts[0]].append(save)
    once = {fault.whole: fault for fault in reversed([*faults, *(() if doubts else missing)])}
    report.faults += [_finding(fault, step) for fault in reversed(once.values())]


def _is_over(trained: Trained) -> bool:
    """Whether all that the ranks save after this step is in their record."""
    record = trained.alignment.runs.candidate
    return trained.step < record.steps or all(header.final_step is not None for header in record.headers)


def _step_of_copy(files: Files) -> int | None:
    """The earlier step of which the files are a whole copy, if they could have been kept as the best so far."""
    steps = [fault.difference.as_of for fault in files.wrong]
    if not steps or None in steps or any(files.trained.are_late(fault.whole) for fault in files.wrong):
        return None
    step = min(filter(None, steps), default=START)
    return step if step != START and not replace(files, trained=files.trained.at(step)).wrong else None


def _finding(fault: SavedFault, step: int) -> TrainingFinding:
    (rank, save), name, difference = fault.file, fault.whole.name, fault.difference
    headline = f"step {step}: {_title(save)} {_WORDS.get(difference.cause, 'has other values of')} {name}"
    explanation = (
        f"{difference.explanation}\nWhere the ranks save {save.name}, the reference saves all of it as trained."
    )
    parting = Parting("script", None, save.place, ())
    return TrainingFinding(
        "saved", name, step, difference.ranks or (rank,), headline, difference.cause, explanation, parting
    )
