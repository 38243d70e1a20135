"""The topology file that `refshard calibrate` writes and `--topology` reads."""

import itertools
import json
import math
import os
from collections.abc import Sequence
from typing import Any

from refshard.atomic_write import write_text_atomically
from refshard.documents import JsonObject, is_version, read_at_most, without_repeats
from refshard.errors import InputError, warn
from refshard.redistribute.steps import Collective
from refshard.redistribute.timings import DimTiming, Rate, Timings
from refshard.redistribute.topology import Topology
from refshard.text import printable, quoted

FORMAT = "refshard-topology"
VERSION = 1
_MOST_BYTES = 2**20
_LEAST_BANDWIDTH = 1e-12
_LOCAL = ("call_us", "step_us", "collective_us", "padding_us", "copy_gib_s")
_RATE = ("latency_us", "bandwidth_gib_s")
_COLLECTIVES = tuple(str(collective) for collective in Collective if collective is not Collective.NONE)


def load_topology(path: str | os.PathLike[str]) -> Topology:
    """The topology in a file, with its timings."""
    try:
        return _topology(json.loads(read_at_most(path, _MOST_BYTES), object_pairs_hook=without_repeats))
    except OSError as error:
        problem = f"{error.strerror}. Write one with `refshard calibrate`."
    except InputError as error:
        problem = str(error)
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON ({error}). Repair it, or write it again with `refshard calibrate`."
    raise InputError(f"topology file {printable(os.fspath(path))}: {problem}")


def _topology(document: object) -> Topology:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f'format must be "{FORMAT}", in an object. Name the file that `refshard calibrate` wrote.')
    # The version comes first, since a later one may have other fields.
    if (version := document.get("version", VERSION)) is True or not is_version(version, VERSION):
        raise InputError(f"version is {quoted(version)}, but this refshard reads version {VERSION}. Calibrate again.")
    top = JsonObject(document, "", ("format", "version", "device_type", "mesh_dims"), ("devices_per_host", "local"))
    if str(top.fields["device_type"]).strip().lower() not in ("cpu", "cuda"):
        top.refuse("device_type", '"cpu" or "cuda"')
    if not isinstance(dims := top.fields["mesh_dims"], list) or not dims:
        top.refuse("mesh_dims", "a list of one object or more, outermost dim first")
    local = JsonObject(top.fields.get("local", {}), "local", (), _LOCAL)
    timings = Timings(
        tuple(_dim(dim, index) for index, dim in enumerate(dims)),
        local.number("call_us", 0),
        Rate(local.number("step_us", 0), local.number("copy_gib_s", _LEAST_BANDWIDTH, math.inf)),
        local.number("collective_us", 0),
        local.number("padding_us", 0),
    )
    _warn_of_reversed_dims(timings.dims)
    devices_per_host = top.count("devices_per_host") if "devices_per_host" in top.fields else None
    return Topology(top.fields["device_type"], devices_per_host, timings=timings)


def _warn_of_reversed_dims(dims: Sequence[DimTiming]) -> None:
    """Dims that are listed innermost first would put the slow link inside a host. Noise explains a small difference."""
    for outer, inner in itertools.pairwise(dim for dim in dims if dim.size > 1):
        if outer.rate.bandwidth > 4 * inner.rate.bandwidth:
            warn(
                f"in the topology, {quoted(outer.name)} is much faster than {quoted(inner.name)}, which lies inside "
                "it. mesh_dims go outermost first: hosts, then the devices of a host."
            )


def _dim(value: object, index: int) -> DimTiming:
    dim = JsonObject(value, f"mesh_dims[{index}]", ("size", *_RATE), ("name", "collectives"))
    listed = JsonObject(dim.fields.get("collectives", {}), dim.path("collectives"), (), _COLLECTIVES)
    rates = [(Collective(key), _rate(JsonObject(rate, listed.path(key), _RATE))) for key, rate in listed.fields.items()]
    return DimTiming(dim.text("name", str(index)), dim.count("size"), _rate(dim), tuple(rates))


def _rate(link: JsonObject) -> Rate:
    return Rate(link.number("latency_us", 0), link.number("bandwidth_gib_s", _LEAST_BANDWIDTH))


def topology_json(topology: Topology) -> dict[str, Any]:
    """The file's document."""
    timings = topology.measured()
    dims = [
        {
            "name": dim.name,
            "size": dim.size,
            **dict(zip(_RATE, dim.rate)),
            "collectives": {str(collective): dict(zip(_RATE, rate)) for collective, rate in dim.collectives},
        }
        for dim in timings.dims
    ]
    local = {
        "call_us": timings.call,
        "step_us": timings.local.latency,
        "collective_us": timings.issue,
        "padding_us": timings.padding,
        "copy_gib_s": timings.local.bandwidth,
    }
    return {
        "format": FORMAT,
        "version": VERSION,
        "device_type": topology.device_type,
        "devices_per_host": topology.devices_per_host,
        "mesh_dims": dims,
        "local": {name: value for name, value in local.items() if math.isfinite(value)},
    }


def save_topology(topology: Topology, path: str | os.PathLike[str]) -> None:
    """Write a topology that has timings."""
    write_text_atomically(path, json.dumps(topology_json(topology), indent=2) + "\n")
