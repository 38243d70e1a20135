"""A random number generator for each GPU, apart from the host's.

Like CUDA's, its state is a seed and an offset, which is what DTensor moves about to keep ranks in step. The numbers
themselves are not CUDA's: each op draws from a CPU generator seeded with a hash of the two.
"""

import functools
import hashlib
import math
import secrets
import struct
import weakref
from typing import Any

import torch

from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.locations import HOST, RUNNING, gpu_named, known_location, location_named, location_of_op
from refshard_sim.standin.patching import Constructor, Table, Wrap, register_kernel, under

# The ops with a CPU kernel that draws. All other random ops are built from these.
_RANDOM_OPS = (
    *("bernoulli.out", "bernoulli_.Tensor", "bernoulli_.float", "binomial", "cauchy_", "exponential_", "geometric_"),
    *("log_normal_", "multinomial", "multinomial.out", "normal.Tensor_Tensor", "normal.Tensor_float", "normal_"),
    *("normal.float_Tensor", "poisson", "random_", "random_.from", "random_.to", "randperm.generator_out"),
    *("uniform_", "_sample_dirichlet", "_standard_gamma"),
)
_STATE = struct.Struct("<Qq")
# A CUDA kernel moves the offset on by four for each pass that all of an H100's threads make over the tensor.
_ELEMENTS_PER_PASS = 132 * 2048 * 4
_CpuGenerator: Any = torch.Generator
_by_address: "weakref.WeakValueDictionary[int, GpuGenerator]" = weakref.WeakValueDictionary()


class GpuGenerator(_CpuGenerator):
    """`torch.Generator("cuda")`. To C++ it is a CPU generator, which `for_draw` seeds afresh for each op."""

    def __new__(cls, index: int | None) -> Any:
        return super().__new__(cls)

    def __init__(self, index: int | None) -> None:
        self._index, self._seed, self._offset = index, 67280421310721, 0  # Torch's default seed.
        _by_address[self._cdata] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuGenerator, (self._index,), self.get_state()

    def __setstate__(self, state: torch.Tensor) -> None:
        self.set_state(state)

    @property
    def device(self) -> Any:
        return torch.device("cuda", self._index)

    def manual_seed(self, seed: int) -> "GpuGenerator":
        self._seed, self._offset = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "GpuGenerator":
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8)

    def set_state(self, state: torch.Tensor) -> "GpuGenerator":
        if state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()))
        return self

    def clone_state(self) -> "GpuGenerator":
        return GpuGenerator(self._index).manual_seed(self._seed).set_offset(self._offset)

    def for_draw(self, elements: int) -> "GpuGenerator":
        """Get ready to draw this many numbers, and move past them."""
        digest = hashlib.blake2b(_STATE.pack(self._seed, self._offset), digest_size=8).digest()
        _CpuGenerator.manual_seed(self, int.from_bytes(digest))
        self._offset += 4 * math.ceil(elements / _ELEMENTS_PER_PASS)
        return self


@functools.cache
def _generator_of(index: int) -> GpuGenerator:
    generator = GpuGenerator(index)
    generator.seed()  # As on real GPUs, ranks that set no seed draw different numbers.
    return generator


def _default(device: Any = None) -> GpuGenerator:
    return _generator_of(gpu_named(device))


class _DefaultGenerators:
    def __len__(self) -> int:
        return GPUS.count

    def __getitem__(self, index: int) -> GpuGenerator:
        return _generator_of(range(GPUS.count)[index])


def _gpu_generator_behind(generator: Any) -> Any:
    """Our generator for one that has come back from C++, as a new Python object of torch's own class."""
    return generator and _by_address.get(generator._cdata, generator)


def _draw(op: Any, proceed: Any, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
    if "generator" in (argument.name for argument in op._schema.arguments[: len(args)]):
        *args, generator = args  # type: ignore[assignment]
    generator = _gpu_generator_behind(generator)
    tensors = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, torch.Tensor)]
    if generator is None:
        location = location_of_op(tensors, set()) if RUNNING.location is None else RUNNING.location
        generator = None if location is None or location == HOST else _generator_of(location)
    else:
        _check_device(generator, known_location(tensors[0]) if RUNNING.location is None else RUNNING.location)
    if isinstance(generator, GpuGenerator):
        generator.for_draw(args[0] if op is torch.ops.aten.randperm.generator_out else tensors[0].numel())
    return proceed(*args, generator=generator, **kwargs)


def _check_device(generator: Any, location: int | None) -> None:
    wanted, found = "cpu" if location == HOST else "cuda", "cuda" if isinstance(generator, GpuGenerator) else "cpu"
    if location is not None and wanted != found:
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")


def draw_from_gpu_generators() -> None:
    """Make random ops on a GPU's tensors use its generator."""
    for name in _RANDOM_OPS:
        register_kernel(f"aten::{name}", _draw, "BackendSelect")


def _make_generator(original: Any, device: Any = "cpu") -> Any:
    if location_named(device) in (None, HOST):
        return original(device)
    GPUS.start()
    return GpuGenerator(torch.device(device).index)


def _distribute_region(original: Any, tracker: Any, spec: Any, *args: Any, **kwargs: Any) -> Any:
    if "generator" in kwargs:
        kwargs["generator"] = _gpu_generator_behind(kwargs["generator"])
    return original(tracker, spec, *args, **kwargs)


def _for_all(method: str) -> Any:
    def call(*args: Any) -> None:
        for index in range(GPUS.count):
            getattr(_generator_of(index), method)(*args)

    return call


def _set_all_states(states: Any) -> None:
    for index, state in enumerate(states):
        _default(index).set_state(state)


TABLE: Table = {
    "torch.Generator": Constructor(_make_generator),
    "torch.distributed.tensor._random.OffsetBasedRNGTracker._distribute_region": Wrap(_distribute_region),
    **under(
        "torch.cuda",
        {
            "default_generators": _DefaultGenerators(),
            "manual_seed": lambda seed: _default().manual_seed(seed) and None,
            "manual_seed_all": _for_all("manual_seed"),
            "seed": lambda: _default().seed() and None,
            "seed_all": _for_all("seed"),
            "initial_seed": lambda: _default().initial_seed(),
            "get_rng_state": lambda device="cuda": _default(device).get_state(),
            "get_rng_state_all": lambda: [_default(index).get_state() for index in range(GPUS.count)],
            "set_rng_state": lambda new_state, device="cuda": _default(device).set_state(new_state) and None,
            "set_rng_state_all": _set_all_states,
        },
    ),
}
