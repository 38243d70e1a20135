"""From parsed JSON to the schema's classes, with every type checked."""

import dataclasses
import json
import types
import typing
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeVar

from refshard.text import quoted
from refshard.training.records.schema import Sharding

T = TypeVar("T")


def decode(kind: type[T], document: object) -> T:
    """Raises `TypeError` where the document does not fit. Fields that a later release adds are passed over."""
    decoded: T = _decoder(typing.cast(Any, kind))(document)
    return decoded


def _checked(value: Any, kind: type) -> Any:
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise TypeError(f"{quoted(value)} stands where a {'count' if kind is int else kind.__name__} belongs")
    return value


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin in (list, tuple):
        item = _decoder(arguments[0])
        return lambda value: origin(map(item, _checked(value, list)))
    if origin is dict:
        entry = _decoder(arguments[1])
        return lambda value: {key: entry(item) for key, item in _checked(value, dict).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {field.name: _decoder(typing.cast(Any, field.type)) for field in dataclasses.fields(kind)}

        def build(value: Any) -> Any:
            return kind(**{key: fields[key](item) for key, item in _checked(value, dict).items() if key in fields})

        return _shared(build) if kind is Sharding else build
    return lambda value: _checked(value, kind)


def _shared(build: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Builds equal documents once. A record repeats a few shardings for every tensor of every step."""
    by_text = lru_cache(maxsize=4096)(lambda text: build(json.loads(text)))
    return lambda value: by_text(json.dumps(value))
