"""Putting users' text and our numbers into messages."""

import difflib
import re
from collections.abc import Iterable
from itertools import groupby
from urllib.parse import quote, unquote

_LONGEST_QUOTE = 80
_MOST_LISTED = 8
_HIDDEN = "***"
# pathlib makes one slash of a URL's two.
_SCHEME = r"(?i:(?<![a-z0-9+])(?!file:)(?:[a-z][a-z0-9+]{1,30}://|(?:https?|s?ftp|s3a?|gc?s):/(?!/)))"
_URL_IN_TEXT = re.compile(rf"""{_SCHEME}(?:[^\s'"<>]|'(?=[\w@%]))*(?<![).,;:])""")
# A password may hold an unescaped / or ?, as keys of AWS do. Then a colon that starts no port gives it away.
_LOGIN = re.compile(r"[^/?#\[:]*:(?!\d*(?:[/?#]|$))[^@]*(?:@[^/?#@]*)*(?=@)|[^/?#]*(?=@)")
_SHORTEST_LONE_SECRET = 6


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shown_url(path: str) -> str:
    """A path or a URL as it may be shown: with no login and no query, which may be a signature.

    >>> shown_url("https://me:secret@example.org/step-1?signature=abc")
    'https://***@example.org/step-1?***'
    """
    return "".join(_HIDDEN if is_secret else part for part, is_secret in _url_parts(path))


def without_secrets(text: str, urls: Iterable[str] = ()) -> str:
    """`text` with each URL in it as it may be shown. The secrets of `urls` go wherever they stand, in a URL or not."""
    for secret in sorted({secret for url in urls for secret in _secrets(url)}, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return _URL_IN_TEXT.sub(lambda url: shown_url(url[0]), text) if ":/" in text else text


def _url_parts(path: str) -> list[tuple[str, bool]]:
    """`path` in parts, each with whether it is secret. fsspec chains URLs with `::`."""
    parts: list[tuple[str, bool]] = []
    for link in re.split(r"(?<=::)(?=\w+://)", path):
        if not (scheme := re.search(_SCHEME, link)):
            parts.append((link, False))
            continue
        rest = link[scheme.end() :]
        login = found[0] if (found := _LOGIN.match(rest)) else ""
        place, mark, query = rest[len(login) :].partition("?")
        parts += [(link[: scheme.end()], False), (login, bool(login)), (place + mark, False), (query, bool(query))]
    return parts


def _secrets(url: str) -> set[str]:
    """What a client or a server might repeat of a URL's secrets. A short piece alone would match innocent words."""
    whole = [part for part, is_secret in _url_parts(url) if is_secret]
    pieces = [re.split("[:=]", field, maxsplit=1)[-1] for part in whole for field in part.split("&")]
    long_enough = [piece for piece in whole + pieces if len(piece) >= _SHORTEST_LONE_SECRET]
    return {
        form
        for piece in long_enough
        for form in (piece, repr(piece)[1:-1], unquote(piece), quote(unquote(piece), safe="", errors="replace"))
    }


def quoted(value: object) -> str:
    """A user's value for an error message, cut short when long."""
    shown = repr(shown_url(value)) if type(value) is str else without_secrets(repr(value))
    return shown if len(shown) <= _LONGEST_QUOTE else shown[: _LONGEST_QUOTE - 3] + "..."


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The repair for a misspelt name: the nearest choice, if one is near, then all of them."""
    names = list(choices)
    nearest = difflib.get_close_matches(word[:_LONGEST_QUOTE], names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(map(printable, names))}."


def format_shape(shape: Iterable[int]) -> str:
    """A shape as the command line takes it: `13x6`, or `()` for a 0-d tensor."""
    return "x".join(map(str, shape)) or "()"


def format_bytes(count: float) -> str:
    """A byte count in binary units."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} PiB"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 rank`, `4 ranks`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_indices(numbers: Iterable[int], separator: str = ", ") -> str:
    """`0, 1`, `0-3` or `0-3, 8-11`, in the order given. A long list is cut short."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    shown = [part for run in runs for part in ([f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run))]
    return separator.join(shown if len(shown) <= _MOST_LISTED else [*shown[:2], "...", shown[-1]])


def format_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, `ranks 0, 2`, `ranks 0-7` or `128 ranks (0, 8, ..., 1016)`."""
    listed = sorted(set(map(int, ranks)))
    runs = format_indices(listed)
    return f"{len(listed):,} ranks ({runs})" if "..." in runs else f"{'rank' if len(listed) == 1 else 'ranks'} {runs}"
