"""What differs between torch releases, as data."""

import re
from dataclasses import dataclass

from refshard.errors import InputError
from refshard.text import quoted

DEFAULT_RELEASE = "2.13"


@dataclass(frozen=True)
class Release:
    """The choices that one torch release makes where the meaning leaves room."""

    name: str
    partition_ops: frozenset[str]
    """The reduce ops that a replicated value can become a Partial of."""
    gloo_missing_dtypes: frozenset[str]
    """The dtypes that Gloo's collectives cannot carry."""


_FLOAT8 = {"float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"}

RELEASES = {
    "2.13": Release(
        name="2.13",
        partition_ops=frozenset({"sum", "avg", "min", "max"}),
        gloo_missing_dtypes=frozenset({"int16", "uint16", "uint32", "uint64", *_FLOAT8}),
    ),
}


def _minor_version(version: str) -> tuple[int, int]:
    found = re.match(r"\s*(?:torch[\s=-]*)?v?(\d{1,4})\.(\d{1,4})(?!\d)", version, re.IGNORECASE)
    if not found:
        raise InputError(f"{quoted(version)} is not a torch version. Write one like {DEFAULT_RELEASE!r}.")
    return int(found[1]), int(found[2])


def get_release(torch: "str | Release" = DEFAULT_RELEASE) -> Release:
    """The record for a version such as `2.13` or `2.13.0+cpu`."""
    if isinstance(torch, Release):
        return torch
    release = RELEASES.get(torch) or RELEASES.get("{}.{}".format(*_minor_version(str(torch))))
    if release is None:
        raise InputError(f"torch {quoted(torch)} has no record. Choose from: {', '.join(RELEASES)}.")
    return release


def nearest_release(version: str) -> Release:
    """The record for `version`, or else the closest one; the older wins a tie."""
    major, minor = _minor_version(version)

    def distance(name: str) -> tuple[int, int, int]:
        other_major, other_minor = _minor_version(name)
        return abs(other_major - major), abs(other_minor - minor), other_minor

    return RELEASES[min(RELEASES, key=distance)]
