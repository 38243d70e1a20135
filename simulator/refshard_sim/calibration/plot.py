"""Measured time against each model's prediction, as SVG."""

import math
from collections.abc import Iterator
from html import escape

from refshard.text import counted, format_shape
from refshard_sim.calibration.run import Calibration

# In pixels.
_SIDE, _LEFT, _TOP, _PANEL, _HEIGHT = 320, 72, 92, 420, 500
_MODELS = {"torch": ("torch's redistribute_cost", "#d1600a"), "refshard": ("refshard's predicted_time", "#0b6bcb")}


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'


def _duration(exponent: int) -> str:
    """10 to this power, in microseconds."""
    thousands = min(max(exponent // 3, 0), 2)
    return f"{10.0 ** (exponent - 3 * thousands):g} {('µs', 'ms', 's')[thousands]}"


def _axes(decades: range) -> Iterator[str]:
    for index, exponent in enumerate(decades):
        at = index * _SIDE / (len(decades) - 1)
        yield f'<path d="M{at:.1f} 0V{_SIDE}M0 {at:.1f}H{_SIDE}" stroke="#d8dee4"/>'
        yield _text(at, _SIDE + 16, _duration(exponent), 'text-anchor="middle" font-size="10"')
        yield _text(-6, _SIDE - at + 4, _duration(exponent), 'text-anchor="end" font-size="10"')
    yield f'<path d="M0 {_SIDE}L{_SIDE} 0" stroke="#59636e" stroke-dasharray="4 3"/>'
    yield _text(_SIDE / 2, _SIDE + 36, "predicted", 'text-anchor="middle"')
    yield _text(-_SIDE / 2, -54, "measured", 'text-anchor="middle" transform="rotate(-90)"')


def _panel(result: Calibration, model: str, decades: range) -> Iterator[str]:
    def place(microseconds: float) -> float:
        return (math.log10(microseconds) - decades[0]) / (len(decades) - 1) * _SIDE if microseconds else 0.0

    (title, colour), score = _MODELS[model], result.scores[model]
    correlation = "none" if score.rank_correlation is None else f"{score.rank_correlation:.3f}"
    yield _text(0, -30, title, f'font-weight="bold" fill="{colour}"')
    yield _text(0, -12, f"rank correlation {correlation}, median error {score.median_error:.0%}")
    yield from _axes(decades)
    for case in result.held_out:
        predicted = getattr(case, model)
        tip = escape(f"{case}: predicted {predicted:,.0f} µs, measured {case.measured:,.0f} µs")
        centre = f'cx="{place(predicted):.1f}" cy="{_SIDE - place(case.measured):.1f}"'
        look = f'stroke="{colour}" fill="{colour}" fill-opacity="{0.5 if predicted else 0}"'
        yield f'<circle {centre} r="3.5" {look}><title>{tip}</title></circle>'


def draw_plot(result: Calibration) -> str:
    """One panel per model, on the same log scales."""
    logs = [math.log10(time) for case in result.held_out for time in (case.measured, case.torch, case.refshard) if time]
    decades = range(math.floor(min(logs)), math.floor(max(logs)) + 2)
    cases = counted(len(result.held_out), "held-out redistribute")
    title, width = f"{cases} on a {format_shape(result.mesh.shape)} mesh: {result.world}", _PANEL * len(_MODELS) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT}" viewBox="0 0 {width} {_HEIGHT}" '
        f'font-family="sans-serif" font-size="12" fill="#1f2328" role="img" aria-label="{escape(title)}">',
        f'<rect width="{width}" height="{_HEIGHT}" rx="6" fill="#fff"/>',
        _text(_LEFT, 28, title, 'font-size="14"'),
        _text(_LEFT, _HEIGHT - 22, "A perfect prediction lies on the dashed line. A hollow mark is a prediction of 0."),
    ]
    for index, model in enumerate(_MODELS):
        parts += [
            f'<g transform="translate({_LEFT + index * _PANEL},{_TOP})">',
            *_panel(result, model, decades),
            "</g>",
        ]
    return "\n".join([*parts, "</svg>\n"])
