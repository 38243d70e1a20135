"""What all of the notation shares: look-alike characters, brackets, integers, and calls as Python prints them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from refshard.errors import InputError
from refshard.layout.integers import as_shape
from refshard.text import quoted

MAX_TEXT = 4096
MAX_PRINTED_TEXT = 2**21
"""For what torch prints, which may list every rank or a thousand values."""

INTEGER = r"[+-]?\d{1,30}(?:_\d{3}){0,9}"
_LOOKALIKES = str.maketrans("×−–‘’“”", "x--''\"\"", "\ufeff\u200b")
_CLOSERS = {"(": ")", "[": "]", "'": "'", '"': '"', "`": "`"}
_MOST_WRAPPERS = 8
_CALL = re.compile(r"(?:\w+\s*=\s*)?(?:\w+\.)*(\w+)\s*(?=\()")
_KEYWORD = re.compile(r"\s*([A-Za-z_]\w*)\s*[=:]")
_PUNCTUATION = re.compile(r"""'[^']*'|"[^"]*"|[()\[\],]""")


def clean(text: str, what: str, limit: int = MAX_TEXT) -> str:
    """`text` in plain characters, without the space around it."""
    if not isinstance(text, str):
        raise InputError(f"the {what} to parse must be text, not {quoted(text)}. Put it in quotes.")
    if len(text) > limit:
        raise InputError(f"the {what} text has {len(text):,} characters, above the limit of {limit:,}.")
    if re.search("[0-9][⁰¹²³⁴-⁹]", text):  # Normalising would make 10² into 102.
        raise InputError(f"{what} {quoted(text)} has a power, and nothing is evaluated. Write the number in full.")
    return unicodedata.normalize("NFKC", text).translate(_LOOKALIKES).strip()


def unwrap(text: str) -> str:
    """`text` without the brackets and quotes around it."""
    for _ in range(_MOST_WRAPPERS):
        if len(text) < 2 or _CLOSERS.get(text[0]) != text[-1]:
            break
        text = text[1:-1].strip()
    return text


def parse_integers(text: str, what: str, example: str) -> tuple[int, ...]:
    """Integers separated by `x`, commas or spaces, in any brackets."""
    body = unwrap(re.sub(r"^(?:torch\.)?size\s*(?=\()", "", unwrap(clean(text, what)).lower())).removesuffix(",")
    fields = re.split(r"\s*[x*,]\s*|\s+", body.strip()) if body else []
    for field in fields:
        if not re.fullmatch(INTEGER, field):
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


def split_brackets(text: str) -> tuple[list[str], str]:
    """The items inside the bracket that `text` starts with, and the text after it."""
    items, start, depth = [], 1, 0
    for found in _PUNCTUATION.finditer(text):
        depth += (found[0] in "([") - (found[0] in ")]")
        if depth == 0 or (depth == 1 and found[0] == ","):
            items.append(text[start : found.start()].strip())
            start = found.end()
        if depth == 0 and found[0] != _CLOSERS[text[0]]:
            break
        if depth == 0:
            return (items if items[-1] else items[:-1]), text[start:].strip()
    raise InputError(f"{quoted(text)} has a bracket that is never closed. Paste all of it.")


def called_name(text: str) -> str | None:
    """`devicemesh` for `mesh = dist.DeviceMesh(...)`, and None for text that is no call."""
    found = _CALL.match(text)
    return found[1].lower() if found else None


class ParsedCall(NamedTuple):
    """A call's arguments as text, by lower-case name, and the text after it."""

    arguments: dict[str, str]
    rest: str


def read_call(text: str, positional: Sequence[str], keywords: Sequence[str] = ()) -> ParsedCall:
    """Bind the arguments of the call that `text` starts with. One that has no name here is refused, not dropped."""
    items, rest = split_brackets(text[text.index("(") :])
    arguments: dict[str, str] = {}
    for at, item in enumerate(items):
        keyword = _KEYWORD.match(item)
        name = keyword[1].lower() if keyword else positional[at] if at < len(positional) else ""
        if name in arguments or name not in (*positional, *keywords):
            raise InputError(f"cannot read the argument {quoted(item)} of {quoted(text)}. Leave it out.")
        arguments[name] = item[keyword.end() if keyword else 0 :].strip()
    return ParsedCall({name: value for name, value in arguments.items() if value != "None"}, rest)
