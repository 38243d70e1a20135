"""What the sweep of torch's op database found for each op, and the answer to "is this op safe?"."""

import dataclasses
import fnmatch
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from refshard.cases.op_names import Op, public_name
from refshard.cases.ops import OpCase
from refshard.defects.aten.entry import AtenDefect
from refshard.defects.entry import Defect
from refshard.defects.lookup import ledger
from refshard.errors import InputError
from refshard.layout import Placement
from refshard.releases import DEFAULT_RELEASE, Release
from refshard.text import quoted, suggestion

FORMAT_VERSION = 1
PUBLISHED = Path(__file__).with_name("sweeps")
"""One file for each release that has been swept. `make op-db-page` writes them."""


@dataclass(frozen=True)
class OpVerdict:
    """One op of the database, on one torch. Each case is a call of one of its `aten` ops."""

    name: str
    aten: tuple[str, ...] = ()
    agree: int = 0
    unsupported: int = 0
    unchecked: int = 0
    known: int = 0
    unexplained: int = 0
    defects: tuple[str, ...] = ()
    no_rule: tuple[str, ...] = ()
    """The aten ops, other than forms in place or with `out=`, of which torch supported no case."""
    reason: str = ""
    """Why no case was judged, or why some were not."""

    @property
    def cases(self) -> int:
        return self.agree + self.unsupported + self.unchecked + self.known + self.unexplained

    @property
    def verdict(self) -> str:
        """`diverged`, `known`, `unsupported`, `not checked` or `agrees`: the first that some case calls for."""
        if self.unexplained or self.known:
            return "diverged" if self.unexplained else "known"
        if any("backward" not in name for name in self.no_rule):
            return "unsupported"
        return "not checked" if self.unchecked >= self.agree else "agrees"

    def to_json(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value}

    @classmethod
    def from_json(cls, fields: dict[str, object]) -> "OpVerdict":
        return cls(**{name: tuple(field) if isinstance(field, list) else field for name, field in fields.items()})  # type: ignore[arg-type]


@cache
def published_verdicts(release: str) -> dict[str, OpVerdict]:
    """By op name. It is empty for a release that has not been swept."""
    path = PUBLISHED / f"{release}.json"
    ops = json.loads(path.read_text(encoding="utf-8"))["ops"] if path.exists() else []
    return {entry["name"]: OpVerdict.from_json(entry) for entry in ops}


def matching_names(glob: str, names: Iterable[str]) -> list[str]:
    """`div` finds the op and its variants. Failing that, `mse_loss` finds `nn.functional.mse_loss`."""
    pattern, names = bare_name(glob), list(names)
    for forms in (pattern, f"{pattern}.*", f"torch.{pattern}"), (f"*.{pattern}", f"*.{pattern}.*"):
        if found := [name for name in names if any(fnmatch.fnmatchcase(name, form) for form in forms)]:
            return found
    return []


def bare_name(name: str) -> str:
    """An op's name as people paste it, such as `F.mse_loss` or `aten::mse_loss`, without what comes before it."""
    return re.sub(r"^(torch\.)?(ops\.)?(aten(\.|::)|Tensor\.|F\.)?|\(\)$", "", name.strip())


def kind_of(placement: Placement) -> str:
    """`R`, `S` for any shard, or a Partial such as `P(sum)`."""
    return str(placement) if placement.is_replicate() or placement.is_partial() else "S"


def placement_kinds(entry: Defect) -> tuple[str, ...]:
    """The kinds of placement that meet an entry. Only those about aten ops say, and the rest give none."""
    return entry.placements if isinstance(entry, AtenDefect) else ()


def _is_about(entry: Defect, family: str) -> bool:
    if isinstance(entry, AtenDefect):
        return bool({family, f"{family}_", family.removesuffix("_"), f"{family}_backward"} & {*entry.ops})
    if not isinstance(entry.pinned, OpCase):
        return False
    names = public_name(family), f"{public_name(family)}_"
    return any(name == entry.pinned.op for name in names) or any(
        len(entry.pinned.inputs) == 1 and entry.applies_to(dataclasses.replace(entry.pinned, op=name)) for name in names
    )


def op_safety(name: str, release: Release) -> tuple[list[OpVerdict], list[Defect]]:
    """The verdicts of the database's ops that `name` stands for, and the ledger's entries about them."""
    swept = published_verdicts(release.name) or published_verdicts(DEFAULT_RELEASE)
    family = bare_name(name).split(".")[0]
    names = matching_names(name, swept) or matching_names(family.removesuffix("_"), swept)
    # An aten op that has an entry of its own in the database is no part of the answer for one that merely calls it.
    borrowed = {op.split(".")[0] for op in swept if op not in names}
    families = {family, *(aten for op in names for aten in swept[op].aten if aten.removesuffix("_") not in borrowed)}
    verdicts = [swept[op] for op in names if swept is published_verdicts(release.name)]
    met = {id_ for verdict in verdicts for id_ in verdict.defects}
    about = [entry for entry in ledger() if entry.id in met or any(_is_about(entry, family) for family in families)]
    if not (names or family in Op.__members__.values() or any(family in verdict.aten for verdict in swept.values())):
        raise InputError(f"there is no op {quoted(name)} in torch's op database. {suggestion(bare_name(name), swept)}")
    return verdicts, [entry for entry in about if release.name in entry.releases]
