"""Walking, flattening and rebuilding nested dicts, lists and tuples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, TypeAlias

from refshard.errors import InputError
from refshard.text import quoted

MAX_DEPTH = 128
MAX_ENTRIES = 20_000_000

Path: TypeAlias = tuple[str | int, ...]
"""Dict keys, as strings, and list indices, as ints."""
StateDict: TypeAlias = Mapping[Any, Any]
CONTAINERS = (Mapping, list, tuple)


def key_of(path: Iterable[object]) -> str:
    """A path's flat key."""
    return ".".join(map(str, path))


def children(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def check_nesting(root: object) -> None:
    """Refuse cycles, and nesting or size past the limits. A shared container is visited only once."""
    measured: dict[int, tuple[int, int, object]] = {}
    above: set[int] = set()

    def measure(container: object, path: tuple[object, ...]) -> tuple[int, int]:
        if id(container) in above:
            raise InputError(f"{quoted(key_of(path))} refers to a container that holds it. Remove the cycle.")
        depth, entries, _ = measured.get(id(container), (1, -1, None))
        if len(path) + depth > MAX_DEPTH:
            raise InputError(f"{quoted(key_of(path))} is nested past the limit of {MAX_DEPTH} levels. Flatten it.")
        if entries < 0:
            entries = 0
            above.add(id(container))
            for key, child in children(container):
                below, within = measure(child, (*path, key)) if isinstance(child, CONTAINERS) else (0, 0)
                depth, entries = max(depth, below + 1), entries + within + 1
            above.remove(id(container))
            measured[id(container)] = depth, entries, container
        if entries > MAX_ENTRIES:
            raise InputError(
                f"{quoted(key_of(path) or 'the state dict')} expands to more than the limit of {MAX_ENTRIES:,} "
                "entries. Hold long lists as arrays."
            )
        return depth, entries

    if isinstance(root, CONTAINERS):
        measure(root, ())


def check_state_dict(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise InputError(f"a state dict must be a dict, not {quoted(state_dict)}. Put the value under a key.")
    check_nesting(state_dict)


def expands_always(value: object) -> bool:
    return isinstance(value, CONTAINERS)


def slots(
    container: Any, expands: Callable[[Any], bool] = expands_always, path: Path = ()
) -> Iterator[tuple[Path, Any, Any]]:
    """Each leaf's path, with the container and the true key under which it is found."""
    is_mapping = isinstance(container, Mapping)
    for key, child in children(container):
        below = (*path, str(key) if is_mapping else key)
        if expands(child):
            yield from slots(child, expands, below)
        else:
            yield below, container, key


def traverse_state_dict(state_dict: StateDict, visitor: Callable[[Path, Any], object]) -> None:
    """Call `visitor(path, value)` on everything that is not a dict, list or tuple."""
    check_state_dict(state_dict)
    for path, container, key in slots(state_dict):
        visitor(path, container[key])


def flatten_where(state_dict: StateDict, expands: Callable[[Any], bool]) -> tuple[dict[str, Any], dict[str, Path]]:
    """Leaves by flat key, and each flat key's path."""
    check_state_dict(state_dict)
    flat: dict[str, Any] = {}
    paths: dict[str, Path] = {}
    for path, container, key in slots(state_dict, expands):
        name = key_of(path)
        if name in flat:
            raise InputError(
                f"the paths {quoted(paths[name])} and {quoted(path)} both flatten to {quoted(name)}. Rename one."
            )
        flat[name], paths[name] = container[key], path
    return flat, paths


def flatten_state_dict(state_dict: StateDict) -> tuple[dict[str, Any], dict[str, Path]]:
    """Expand every dict, list and tuple. As in torch, empty ones vanish and keys become strings.

    >>> flatten_state_dict({"a": {3: (1, 2)}, "b": []})
    ({'a.3.0': 1, 'a.3.1': 2}, {'a.3.0': ('a', '3', 0), 'a.3.1': ('a', '3', 1)})
    """
    return flatten_where(state_dict, expands_always)


def _check_path(path: Any) -> None:
    steps_are_valid = isinstance(path, tuple | list) and all(
        type(step) is str or (type(step) is int and 0 <= step < MAX_ENTRIES) for step in path
    )
    if not (steps_are_valid and 0 < len(path) <= MAX_DEPTH):
        raise InputError(
            f"{quoted(path)} is not a path. Give a tuple of 1 to {MAX_DEPTH} dict keys (strings) and list indices "
            f"(ints from 0 to {MAX_ENTRIES:,})."
        )


def _is_missing(container: Any, step: Any) -> bool:
    return step >= len(container) or container[step] is None if isinstance(container, list) else step not in container


def set_element(root_dict: MutableMapping[Any, Any], path: Path, value: Any) -> None:
    """Store `value` at `path`. A string step makes a dict, and an int step a list, padded with None."""
    _check_path(path)
    container: Any = root_dict
    step: Any
    for depth, step in enumerate(path):
        if not isinstance(container, MutableMapping) and not (isinstance(container, list) and type(step) is int):
            raise InputError(
                f"{quoted(key_of(path))} cannot be set, since {quoted(key_of(path[:depth]))} is {quoted(container)}. "
                f"It must be a {'list' if type(step) is int else 'dict'}."
            )
        if depth == len(path) - 1 or _is_missing(container, step):
            break
        container = container[step]
    # The missing part is built apart and attached last, so that a refusal above leaves nothing behind.
    for inner in reversed(path[depth + 1 :]):
        value = {inner: value} if isinstance(inner, str) else [*[None] * inner, value]
    if isinstance(container, list):
        container.extend([None] * (step + 1 - len(container)))
    container[step] = value


def unflatten_state_dict(state_dict: StateDict, mapping: Mapping[str, Path]) -> dict[str, Any]:
    """Undo either flattening. Tuples come back as lists, and dropped entries of a list as None."""
    nested: dict[str, Any] = {}
    for key in state_dict:
        if key not in mapping:
            raise InputError(f"{quoted(key)} has no path in the mapping. Use the mapping that flattening returned.")
        _check_path(mapping[key])
    leaves = {tuple(mapping[key]): key for key in state_dict}
    for key, value in state_dict.items():
        path = tuple(mapping[key])
        clash = next((leaves[path[:end]] for end in range(1, len(path) + 1) if path[:end] in leaves), key)
        if clash != key:
            raise InputError(f"{quoted(key)} would be stored on or inside {quoted(clash)}. Give each its own path.")
        set_element(nested, path, value)
    return nested
