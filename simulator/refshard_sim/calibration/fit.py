"""From times to links, and how well a model's predictions match times."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refshard.layout import Mesh
from refshard.redistribute import RedistributePlan
from refshard.redistribute.timings import GIB, DimTiming, Rate, Timings, step_load
from refshard_sim.calibration.workload import Probe

Floats = NDArray[np.float64]
MOST_BANDWIDTH = 1e6
"""In GiB/s. A fit gives this where the time did not grow with the size."""


def fit_costs(amounts: ArrayLike, times: ArrayLike, known: ArrayLike = 0.0) -> list[float]:
    """The cost of a unit in each column of `amounts`, none negative, that best explains `times` beyond `known`.

    Errors count relative to the time, or else the largest sizes would decide everything.
    """
    measured = np.asarray(times, float)
    matrix, target = np.asarray(amounts, float) / measured[:, None], 1 - np.asarray(known) / measured
    scale = np.linalg.norm(matrix, axis=0)
    scale[scale == 0] = 1
    # With five columns at most, trying each set of them is the whole of non-negative least squares.
    fits = [
        np.linalg.lstsq(matrix / scale * used, target)[0] * used / scale
        for used in itertools.product((0, 1), repeat=len(scale))
    ]
    best = min((fit for fit in fits if (fit >= 0).all()), key=lambda fit: float(np.linalg.norm(matrix @ fit - target)))
    return [abs(float(cost)) for cost in best]


def _rate(latency: float, per_byte: float) -> Rate:
    bandwidth = min(1e6 / GIB / per_byte if per_byte else math.inf, MOST_BANDWIDTH)
    return Rate(_rounded(latency), _rounded(bandwidth))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def fit_links(mesh: Mesh, times: Mapping[Probe, float]) -> Timings:
    """Each mesh dim's latency and bandwidth, over all collectives and for each."""

    def rate(probes: list[Probe]) -> Rate:
        return _rate(*fit_costs([probe.load(mesh) for probe in probes], [times[probe] for probe in probes]))

    dims = []
    for dim, size in enumerate(mesh.shape):
        here = [probe for probe in times if probe.mesh_dim == dim]
        kinds = dict.fromkeys(probe.collective for probe in here)
        by_kind = tuple((kind, rate([probe for probe in here if probe.collective is kind])) for kind in kinds)
        dims.append(DimTiming(mesh.dim_name(dim), size, rate(here), by_kind))
    return Timings(tuple(dims))


def fit_local_work(links: Timings, plans: Sequence[RedistributePlan], times: Sequence[float]) -> Timings:
    """`links`, with the time that they leave unexplained shared among calls, steps, collectives, pads and copies."""
    on_the_wire = [sum(map(links.wire_time, plan.steps)) for plan in plans]
    call, step, issue, padding, per_byte = fit_costs(list(map(_local_work, plans)), times, on_the_wire)
    return dataclasses.replace(
        links, call=_rounded(call), local=_rate(step, per_byte), issue=_rounded(issue), padding=_rounded(padding)
    )


def _local_work(plan: RedistributePlan) -> tuple[int, ...]:
    loads = list(map(step_load, plan.steps))
    collectives, pads = sum(load.hops > 0 for load in loads), sum(load.padded for load in loads)
    return 1, len(loads), collectives, pads, sum(load.copied for load in loads)


class Score(NamedTuple):
    """How a model's predictions compare with measured times."""

    rank_correlation: float | None
    """Spearman's. None if either side is the same throughout."""
    median_error: float
    """Of |predicted - measured| / measured."""
    median_error_rescaled: float
    """The same, after one factor has removed the model's bias. This forgives constants meant for other hardware."""


def _ranks(values: Floats) -> Floats:
    """Tied values share the mean of their places."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Floats = (np.cumsum(counts) - (counts - 1) / 2)[group]
    return ranks


def score(predicted: Sequence[float], measured: Sequence[float]) -> Score:
    ours, real = np.asarray(predicted, float), np.asarray(measured, float)
    correlation = float(np.corrcoef(_ranks(ours), _ranks(real))[0, 1]) if np.ptp(ours) and np.ptp(real) else None
    ratios = ours / real
    bias = np.median(ratios[ratios > 0]) if ratios.any() else 1.0
    return Score(correlation, float(np.median(abs(ratios - 1))), float(np.median(abs(ratios / bias - 1))))
