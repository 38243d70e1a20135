"""Writing pickles that name torch's classes, with no torch here to import them from."""

import io
import pickle
from typing import Any

import numpy as np

from refshard.storage.records.payload import StorageView
from refshard.storage.records.unpickle import Opaque

_SHORT_TUPLES = {1: pickle.TUPLE1, 2: pickle.TUPLE2, 3: pickle.TUPLE3}
_MOST_PLAIN_PARTS, _DEEPEST_PLAIN_DATA = 2**23, 50


class Pickler:
    """Pickles numbers, strings, containers and `Opaque`s: a name, a call, or with a state an instance.

    Protocol 4 comes out as Python's own pickler lays it out, less the frames. Protocol 2 is what `torch.load` takes.
    """

    def __init__(self, protocol: int) -> None:
        self._output = bytearray([*pickle.PROTO, protocol])
        self._is_modern = protocol >= 4
        self._memo: dict[object, bytes] = {}
        self._memo_size = 0

    def dumps(self, value: object) -> bytes:
        self._save(value)
        return bytes(self._output + pickle.STOP)

    def _save(self, value: Any) -> None:
        if value is None or isinstance(value, int | float):
            self._output += pickle.dumps(value, 2)[2:-1]
        elif isinstance(value, str):
            self._save_text(value)
        elif isinstance(value, Opaque):
            self._save_opaque(value)
        elif isinstance(value, tuple):
            self._save_tuple(value)
        elif isinstance(value, Items | dict):
            self._fill(pickle.EMPTY_DICT, (part for pair in value.items() for part in pair), pickle.SETITEMS)
        else:
            self._fill(pickle.EMPTY_LIST, value, pickle.APPENDS)

    def _write(self, opcodes: bytes, remember_as: object = None) -> None:
        """Write opcodes that leave a new object on the stack, and memoise it."""
        index = self._memo_size
        self._memo_size += 1
        argument = index.to_bytes(1 if index < 256 else 4, "little")
        put, get = (pickle.BINPUT, pickle.BINGET) if index < 256 else (pickle.LONG_BINPUT, pickle.LONG_BINGET)
        self._output += opcodes + (pickle.MEMOIZE if self._is_modern else put + argument)
        if remember_as is not None:
            self._memo[remember_as] = get + argument

    def _save_text(self, text: str) -> None:
        if text in self._memo:
            self._output += self._memo[text]
            return
        data = text.encode("utf-8", "surrogatepass")
        opcode, width = (pickle.SHORT_BINUNICODE, 1) if self._is_modern and len(data) < 256 else (pickle.BINUNICODE, 4)
        self._write(opcode + len(data).to_bytes(width, "little") + data, text)

    def _save_tuple(self, items: tuple[Any, ...]) -> None:
        if not items:
            self._output += pickle.EMPTY_TUPLE
            return
        self._output += b"" if len(items) in _SHORT_TUPLES else pickle.MARK
        for item in items:
            self._save(item)
        self._write(_SHORT_TUPLES.get(len(items), pickle.TUPLE))

    def _fill(self, empty: bytes, items: Any, fill: bytes) -> None:
        self._write(empty)
        self._output += pickle.MARK
        for item in items:
            self._save(item)
        self._output += fill

    def _save_opaque(self, value: Opaque) -> None:
        if value.name == PERSISTENT:
            self._save(value.args)
            self._output += pickle.BINPERSID
            return
        module, _, name = value.name.rpartition(".")
        if (module, name) in self._memo:
            self._output += self._memo[module, name]
        else:
            self._write(pickle.GLOBAL + f"{module}\n{name}\n".encode(), (module, name))
        if value.args is not None:
            self._save(value.args)
            self._write(pickle.REDUCE if value.state is None else pickle.NEWOBJ)
        if value.state is not None:
            self._save(value.state)
            self._output += pickle.BUILD


PERSISTENT = "persistent id"
"""The name of an `Opaque` whose `args` are a persistent id."""


def is_plain_data(value: object) -> bool:
    """Whether a value that we have read is numbers and strings in containers, and few enough to write out in full."""
    level, allowance = [value], _MOST_PLAIN_PARTS
    for _ in range(_DEEPEST_PLAIN_DATA):
        inner: list[object] = []
        for part in level:
            if type(part) not in (type(None), bool, int, float, str, tuple, list, dict):
                return False
            if isinstance(part, tuple | list | dict):
                inner += [*part, *part.values()] if isinstance(part, dict) else part
            if len(inner) > allowance:
                return False
        level, allowance = inner, allowance - len(inner)
    return not level


class _BuiltinsPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Opaque | np.ndarray | StorageView):
            raise pickle.PicklingError
        return NotImplemented


def pickle_builtins(value: object) -> bytes | None:
    """A value that we have read, for `torch.load`. None if it holds a tensor or an object that we only describe."""
    output = io.BytesIO()
    try:
        _BuiltinsPickler(output, 2).dump(value)
    except (pickle.PicklingError, RecursionError):
        return None
    return output.getvalue()


class Items:
    """A dict's items, made as they are written, so that millions of them are never all in memory."""

    def __init__(self, pairs: Any) -> None:
        self._pairs = pairs

    def items(self) -> Any:
        return self._pairs
