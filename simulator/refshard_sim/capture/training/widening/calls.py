"""A call of torch, as the mode sees it."""

from collections.abc import Callable
from typing import Any

import torch

from refshard_sim.bridge.nominal_dtypes import DEMAND, NARROW, nominal_of, wide, without_modes

_WRITE = ("set_data", "set_grad", "setitem", "iand", "ior", "ixor", "ilshift", "irshift")
_NAMES: dict[Any, str] = {}


class ScannedCall:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name = _NAMES.get(function) or _name_of(function)
        self.inputs: list[torch.Tensor] = []
        self.dtype: torch.dtype | None = None
        """The dtype among its arguments, if there is one."""
        self._scan((*args, *kwargs.values()) if kwargs else args)

    def _scan(self, values: Any) -> None:
        for value in values:
            if isinstance(value, torch.Tensor):
                self.inputs.append(value)
            elif type(value) is torch.dtype:
                self.dtype = value
            elif type(value) in (list, tuple) and value and isinstance(value[0], torch.Tensor):
                self._scan(value)

    @property
    def writes(self) -> bool:
        return self.name.endswith("_") or self.name in _WRITE or "out" in self.kwargs

    def nominal(self, index: int = 0) -> torch.dtype:
        with without_modes():
            return nominal_of(self.inputs[index])

    def replace_tensors(self, replace: Callable[[torch.Tensor], torch.Tensor]) -> None:
        def replaced(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(replaced, value))
            return replace(value) if isinstance(value, torch.Tensor) else value

        self.args, self.kwargs = replaced(self.args), {key: replaced(value) for key, value in self.kwargs.items()}

    def as_given(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def widened(self) -> Any:
        if self.dtype not in NARROW:
            return self.as_given()
        DEMAND.note()
        return self.function(*map(wide, self.args), **{key: wide(value) for key, value in self.kwargs.items()})


def _name_of(function: Any) -> str:
    """One name for a function, its method and its overloads. An attribute's setter is `set_` and its name."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = ("set_" if name == "__set__" else "") + getattr(function.__self__, "__name__", "")
    name = "item" if name == "__float__" else name.partition(".")[0]  # It is not the cast `float`.
    _NAMES[function] = name = name[2:-2] if name.endswith("__") else name.lstrip("_")
    return name
