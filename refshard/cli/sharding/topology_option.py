"""`--topology FILE`, and how it combines with `--device` and `--devices-per-host`."""

from pathlib import Path
from typing import Annotated

import typer

from refshard.errors import InputError
from refshard.redistribute import Topology
from refshard.redistribute.topology_file import load_topology

TopologyOption = Annotated[
    Path | None,
    typer.Option("--topology", metavar="FILE", help="What `refshard calibrate` wrote: predict the time as well."),
]


def read_topology(device: str | None, devices_per_host: int | None, file: Path | None) -> Topology:
    """The topology that the three options describe. With a file, the other two may only repeat what it says."""
    if file is None:
        return Topology("cpu" if device is None else device, devices_per_host)
    topology = load_topology(file)
    if device is not None and Topology(device).device_type != topology.device_type:
        raise InputError(f"--device is {device}, but the topology was measured on {topology.device_type}. Drop one.")
    if devices_per_host not in (None, topology.devices_per_host):
        raise InputError(
            f"--devices-per-host is {devices_per_host}, but the topology has {topology.devices_per_host}. Drop one."
        )
    return topology
