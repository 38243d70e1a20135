"""A comparison of two training runs as one web page: the module tree, with each tensor's error against its noise."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from html import escape

from refshard.render.page import plain_page
from refshard.text import printable
from refshard.training.comparison import Comparison, Measurement
from refshard.training.wording import describe, format_share

_DECADES = (-9, 1)
_ALWAYS_OPEN = 60
_TITLES = {"parameter": "update", "optimizer-state": "state"}


def _safe(text: str) -> str:
    return escape(printable(text))


@dataclass
class _Node:
    name: str
    children: dict[str, "_Node"] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    why_uncompared: str | None = None

    def at(self, name: str) -> "_Node":
        node = self
        for word in filter(None, name.split(".")):
            node = node.children.setdefault(word, _Node(f"{node.name}.{word}".removeprefix(".")))
        return node

    @property
    def needs_a_look(self) -> bool:
        is_odd = self.why_uncompared or any(measurement.differs for measurement in self.measurements)
        return bool(is_odd) or any(child.needs_a_look for child in self.children.values())


def _position(share: float) -> float:
    """Along the logarithmic axis, in percent."""
    exponent = min(max(math.log10(share) if share > 0 else -math.inf, _DECADES[0]), _DECADES[1])
    return 100 * (exponent - _DECADES[0]) / (_DECADES[1] - _DECADES[0])


def _row(name: str, kind: str, measurements: list[Measurement], is_first: bool) -> str:
    worst = max(measurements, key=lambda measurement: (measurement.differs, measurement.error))
    error = format_share(worst.error) if math.isfinite(worst.error) else "not finite"
    dots = "".join(
        f'<i class="{"dot wrong" if measurement.differs else "dot"}" style="left:{_position(measurement.error):.1f}%" '
        f'title="step {measurement.step}"></i>'
        for measurement in measurements
    )
    return (
        f'<div class="row{" wrong" if worst.differs else ""}{" first" if is_first else ""}">'
        f'<span class="name">{_safe(name)}</span>'
        f'<span>{_TITLES.get(kind, kind)}</span><span class="axis">'
        f'<b style="width:{_position(worst.allowance):.1f}%"></b>{dots}'
        f'</span><span class="number">{error}</span><span class="number">{format_share(worst.allowance)}</span></div>\n'
    )


class _Tree:
    def __init__(self, comparison: Comparison) -> None:
        self._first = next(iter(comparison.findings), None)
        self._is_small = len(comparison.compared) <= _ALWAYS_OPEN
        self.root = _Node("")
        for name in comparison.compared:
            self.root.at(name)
        for measurement in comparison.measurements:
            self.root.at(measurement.name).measurements.append(measurement)
        for name, reason in (comparison.uncompared | comparison.uncompared_buffers).items():
            self.root.at(name).why_uncompared = reason
        for finding in (finding for finding in comparison.findings if finding.name and not finding.step):
            self.root.at(finding.name or "").why_uncompared = "differs at the start"
        parting = self._first and self._first.parting
        self.parted = self.root.at(parting.module) if parting and parting.module is not None else None
        self._mark = f"the runs first part here, in the {parting.phase}" if parting else ""

    def draw(self, node: _Node, word: str) -> str:
        by_kind: dict[str, list[Measurement]] = defaultdict(list)
        for measurement in node.measurements:
            by_kind[measurement.kind].append(measurement)
        first = self._first and (self._first.name, self._first.kind)
        rows = "".join(_row(word, kind, own, (node.name, kind) == first) for kind, own in by_kind.items())
        if node.why_uncompared:
            why = _safe(node.why_uncompared)
            rows += f'<div class="row wrong"><span class="name">{_safe(word)}</span><em>{why}</em></div>'
        if not node.children and node is not self.parted:
            return rows
        mark = f' <mark id="parting">{self._mark}</mark>' if node is self.parted else ""
        is_on_the_way = self.parted is not None and f"{self.parted.name}.".startswith(f"{node.name}.")
        is_open = self._is_small or not node.name or node.needs_a_look or is_on_the_way
        inside = "".join(self.draw(child, key) for key, child in node.children.items())
        return (
            f"<details{' open' if is_open else ''}><summary>{_safe(word)}{mark}</summary>\n{rows}{inside}</details>\n"
        )


def draw_comparison(comparison: Comparison) -> str:
    *report, verdict = [part for line in describe(comparison) for part in line.split("\n")]
    text = "\n".join(map(_safe, report))
    ticks = "".join(f'<u style="left:{_position(10.0**power):.0f}%">1e{power}</u>' for power in range(-8, 1, 2))
    tree = _Tree(comparison)
    link = ' <a href="#parting">Go to where the runs part.</a>' if tree.parted else ""
    body = f"""<main class="comparison">
<pre>{text}</pre>
<p>A dot is one step's error, relative to the reference's size. The bar is what rounding explains.{link}</p>
<div class="row heading"><span class="name">tensor</span><span></span><span class="axis">{ticks}</span>
<span class="number">error</span><span class="number">rounding</span></div>
{tree.draw(tree.root, "model")}</main>"""
    return plain_page("refshard compare", verdict, body, "comparison.css")
