"""Reading shapes, meshes and placements as people type or paste them. Nothing is evaluated."""

import json
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from refshard.errors import InputError
from refshard.layout.integers import as_shape
from refshard.layout.mesh import MAX_RANKS, Mesh
from refshard.layout.placements import REPLICATE, AnyShard, Partial, Placement, Shard, StridedShard
from refshard.text import quoted, suggestion

MAX_TEXT = 4096

Turns: TypeAlias = tuple[int | None, ...]
"""For each mesh dim, its split's turn among those of the same tensor dim, where that was written."""

_INTEGER = r"[+-]?\d{1,30}(?:_\d{3}){0,9}"
_LOOKALIKES = str.maketrans("×−–‘’“”", "x--''\"\"", "\ufeff\u200b")
_CLOSERS = {"(": ")", "[": "]", "'": "'", '"': '"', "`": "`"}
_SHORT_NAMES = {"r": "Replicate", "s": "Shard", "ss": "StridedShard", "_s": "StridedShard", "p": "Partial"}
_NAMES = _SHORT_NAMES | {name.lower(): name for name in _SHORT_NAMES.values()} | {"_stridedshard": "StridedShard"}
_PARAMETERS = {"Replicate": (), "Shard": ("dim",), "StridedShard": ("dim", "split_factor"), "Partial": ("reduce_op",)}
_EXAMPLES = {"Replicate": "R", "Shard": "S(0)", "StridedShard": "SS(0,2)", "Partial": "P(sum)"}
# Torch prints placements with nothing between them, so `RRS(0)` is three.
_RUN_TOGETHER = r"[rp](?=[rp]*(?:ss|_?s)?(?![a-z_]))"
_PLACEMENT = re.compile(
    rf"""[\s,;'"]*(?:[a-z_]+\.)*(?P<name>{_RUN_TOGETHER}|[a-z_]+)\s*
    (?:\((?P<arguments>[^()]*)\)|(?P<bare_dim>-?\d+))?\s*(?:\[\s*(?P<turn>\d{{1,3}})\s*\])?[\s,;'"]*""",
    re.VERBOSE | re.IGNORECASE,
)


def _clean(text: str, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"the {what} to parse must be text, not {quoted(text)}. Put it in quotes.")
    if len(text) > MAX_TEXT:
        raise InputError(f"the {what} text has {len(text):,} characters, above the limit of {MAX_TEXT:,}.")
    if re.search("[0-9][⁰¹²³⁴-⁹]", text):  # Normalising would make 10² into 102.
        raise InputError(f"{what} {quoted(text)} has a power, and nothing is evaluated. Write the number in full.")
    return unicodedata.normalize("NFKC", text).translate(_LOOKALIKES).strip()


def _unwrap(text: str) -> str:
    while len(text) > 1 and _CLOSERS.get(text[0]) == text[-1]:
        text = text[1:-1].strip()
    return text


def parse_integers(text: str, what: str, example: str) -> tuple[int, ...]:
    """Integers separated by `x`, commas or spaces, in any brackets."""
    body = _unwrap(re.sub(r"^(?:torch\.)?size\s*(?=\()", "", _unwrap(_clean(text, what)).lower())).removesuffix(",")
    fields = re.split(r"\s*[x*,]\s*|\s+", body.strip()) if body else []
    for field in fields:
        if not re.fullmatch(_INTEGER, field):
            raise InputError(f"{what} {quoted(text)}: {quoted(field)} is not an integer. Write it like {example}.")
    if re.search(r"\d[, ]0\d\d", body) or (re.search("[x*]", body) and re.search(r",|\d\s+\d", body)):
        raise InputError(
            f"{what} {quoted(text)} is ambiguous: a comma or space may separate dims or thousands. "
            f"Write it like {example}, with no thousands separator."
        )
    return tuple(map(int, fields))


def parse_shape(text: str) -> tuple[int, ...]:
    """`13x6`, `13,6` or `torch.Size([13, 6])`; `()` is a 0-d tensor."""
    return as_shape(parse_integers(text, "shape", "13x6"))


def parse_mesh(text: str) -> Mesh:
    """`4`, `2x2`, `dp=2,tp=2`, or what torch prints: `DeviceMesh((dp=2, tp=2), 'cpu', stride=(2, 1))`."""
    body = _unwrap(_clean(text, "mesh"))
    if body.lower().startswith("devicemesh("):
        return _printed_mesh(body)
    if "=" not in body:
        return Mesh(parse_integers(body, "mesh", "2x2 or dp=2,tp=2"))
    names, sizes = [], []
    for field in re.split(r"\s*,\s*|(?<=\d)\s+(?:x\s+)?(?=[^\s=,])", body.removesuffix(",").strip()):
        name, _, size = (part.strip() for part in field.partition("="))
        if not name or not re.fullmatch(_INTEGER, size):
            raise InputError(f"mesh {quoted(text)}: {quoted(field)} is not name=size. Name every dim, like dp=2,tp=2.")
        names.append(_unwrap(name))
        sizes.append(int(size))
    return Mesh(sizes, names)


def _printed_mesh(text: str) -> Mesh:
    """Torch prints either the ranks or strides. Strides give no first rank, so that is taken to be 0."""
    unreadable = InputError(
        f"cannot tell the ranks of mesh {quoted(text)}. Write it like dp=2,tp=2, and give its ranks."
    )
    sizes = re.match(r"\w+\(\s*\(([^()]*)\)", text)
    grid = parse_mesh(sizes[1]) if sizes else None
    if listed := re.search(r"(?<![^\s,:])\[[^()'\"]*\]", text):
        try:
            ranks = json.loads(listed[0])
        except (ValueError, RecursionError):
            raise unreadable from None
        names = re.findall(r"""['"]([^'"]*)['"]""", text.partition("mesh_dim_names")[2]) or None
        return Mesh(grid.shape, grid.names, ranks=ranks) if grid else Mesh(None, names, ranks=ranks)
    if grid is None:
        raise unreadable
    if "stride=" not in text:
        return grid
    written = re.search(r"stride=(\([^()]*\))", text)
    strides = parse_integers(written[1], "stride", "(2, 1)") if written else ()
    if len(strides) != grid.ndim or not all(0 <= stride <= MAX_RANKS for stride in strides):
        raise unreadable
    ranks = np.asarray(sum(grid.axis(dim) * stride for dim, stride in enumerate(strides)))
    return grid if np.array_equal(ranks, grid.ranks) else Mesh(grid.shape, grid.names, ranks=ranks)


@lru_cache(maxsize=1024)
def parse_placements(text: str) -> tuple[tuple[Placement, ...], Turns]:
    """Placements in our notation or torch's, and the turns written after them."""
    body = _unwrap(re.sub(r"^placements\s*=\s*", "", _clean(text, "placements"), flags=re.IGNORECASE))
    if re.search(r",\s*,", body):
        raise InputError(f"placements {quoted(text)} have nothing between two commas. Write R for a replicated dim.")
    placements, turns, at = [], [], 0
    while at < len(body):
        found = _PLACEMENT.match(body, at)
        if not found:
            raise InputError(
                f"placements {quoted(text)}: cannot read {quoted(body[at:])}. "
                "Write R, S(dim), SS(dim,factor) or P(op) for each mesh dim, like S(0),R."
            )
        placement = _build_placement(found, text)
        if found["turn"] and not isinstance(placement, AnyShard):
            raise InputError(f"placements {quoted(text)}: only a shard takes a turn. Remove [{found['turn']}].")
        placements.append(placement)
        turns.append(int(found["turn"]) if found["turn"] else None)
        at = found.end()
    return tuple(placements), tuple(turns)


def _build_placement(found: re.Match[str], text: str) -> Placement:
    kind = _NAMES.get(found["name"].lower())
    if kind is None and found["name"].lower().lstrip("_") in ("normpartial", "maskpartial"):
        raise InputError(
            f"placements {quoted(text)}: {found['name']} is torch's placement for the inside of one op, and is not "
            "modelled. Its shards have the shapes of P(sum): use that for sizes and traffic."
        )
    if kind is None:
        raise InputError(
            f"placements {quoted(text)}: {quoted(found['name'])} is not a placement. "
            f"{suggestion(found['name'].title(), _PARAMETERS)} In short: {', '.join(_EXAMPLES.values())}."
        )
    parameters = _PARAMETERS[kind]
    malformed = InputError(
        f"placements {quoted(text)}: {quoted(found[0].strip(' ,'))} is malformed. "
        f"{kind} takes ({', '.join(parameters)}), like {_EXAMPLES[kind]}."
    )
    fields = [field for field in (found["arguments"] or found["bare_dim"] or "").lower().split(",") if field.strip()]
    values: dict[str, str] = {}
    for parameter, field in zip(parameters, fields):
        keyword, _, value = (part.strip() for part in field.rpartition("="))
        values[{"": parameter, "sf": "split_factor"}.get(keyword, keyword)] = _unwrap(value)
    if len(values) != len(fields) or not set(values) <= set(parameters):
        raise malformed
    if kind == "Replicate":
        return REPLICATE
    if kind == "Partial":
        return Partial(values.get("reduce_op", "sum").rpartition(".")[2])
    if not all(re.fullmatch(_INTEGER, values.get(parameter, "")) for parameter in parameters):
        raise malformed
    dim = int(values["dim"])
    return Shard(dim) if kind == "Shard" else StridedShard(dim, int(values["split_factor"]))


def format_placements(placements: Sequence[Placement], turns: Turns = ()) -> str:
    """Our notation, which `parse_placements` reads back."""
    turns = turns or (None,) * len(placements)
    return ",".join(f"{placement}{'' if turn is None else f'[{turn}]'}" for placement, turn in zip(placements, turns))
