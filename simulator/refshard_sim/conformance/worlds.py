"""Where a conformance run gets its ranks."""

import importlib
from typing import Any, Self

from refshard_sim.ranks import Outcome, Pool


def call_by_name(name: str, *arguments: object) -> Any:
    """On a rank: call `module:function` of the simulator. Going by name keeps torch out of the parent."""
    module, _, function = name.partition(":")
    return getattr(importlib.import_module(f"refshard_sim.{module}"), function)(*arguments)


class Worlds:
    """A warm pool for each world size, started on first use."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        self._pools: dict[int, Pool] = {}

    def backend(self, world_size: int) -> str:
        """The backend that joins a world of this size."""
        return "gloo"

    def run(self, world_size: int, name: str, arguments: tuple[object, ...], timeout: float) -> Outcome:
        """Call the named function on every rank of a world."""
        if world_size not in self._pools:
            self._pools[world_size] = Pool(world_size, self.device, self.backend(world_size))
        return self._pools[world_size].run(call_by_name, name, *arguments, timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in self._pools.values():
            pool.close()
