"""The streams of a backward pass, which autograd looks after only on real GPUs.

Each node runs on the stream of its forward op, after the nodes that hand it a gradient. The first waits for the
caller's stream, and the caller's stream waits for them all before the final callbacks run.
"""

import contextlib
import functools
from collections import defaultdict
from typing import Any

import torch

from refshard_sim.standin.lanes import DEFAULT_LANE, Mark
from refshard_sim.standin.mode import following_the_host
from refshard_sim.standin.patching import Table, Wrap
from refshard_sim.standin.streams import THREAD, Stream, current_stream, set_stream, stream_of_node

_NO_NUMBER = 2**64 - 1
"""The sequence number of a node that accumulates a leaf's gradient."""
_STREAM = "refshard_stream"


class _BackwardPass:
    def __init__(self, roots: list[Any], streams: dict[Any, Stream]) -> None:
        self._streams, self._caller, self._callers_streams = streams, current_stream(), dict(THREAD.current)
        self._outside = self._node = torch._C._current_autograd_node()
        start = self._caller.lane.mark()
        self._awaited: defaultdict[Any, list[Mark]] = defaultdict(list, {root: [start] for root in roots})
        self._is_between_nodes = False

    def run(self, engine: Any) -> Any:
        with contextlib.ExitStack() as hooks:
            for node in self._streams:
                hooks.enter_context(node.register_prehook(functools.partial(self._before, node)))
                hooks.enter_context(node.register_hook(functools.partial(self._after, node)))
            outer, THREAD.catch_up = THREAD.catch_up, self._catch_up
            try:
                return engine()
            finally:
                self._catch_up()
                THREAD.catch_up = outer

    def _catch_up(self) -> bool:
        """Switch to the running node's stream, and return whether a node is running.

        This is called on demand, since a tensor's hooks run before its node's, so no hook of ours could tell when a
        node begins.
        """
        node = torch._C._current_autograd_node()
        if node is not self._node:
            self._node, self._is_between_nodes = node, False
            stream = self._streams.get(node, self._caller)
            marks = self._awaited.pop(node, [])
            if node is self._outside:
                marks = [used.lane.mark() for used in set(self._streams.values())]
            for mark in marks:
                stream.lane.wait(mark)
            THREAD.current = dict(self._callers_streams)
            set_stream(stream)
        return not self._is_between_nodes

    def _before(self, node: Any, gradients: Any) -> None:
        for gradient in gradients:
            if gradient is not None:
                gradient.record_stream(self._streams[node])

    def _after(self, node: Any, *_: object) -> None:
        self._catch_up()
        mark, self._is_between_nodes = self._streams[node].lane.mark(), True
        for following, _slot in node.next_functions:
            self._awaited[following].append(mark)


def is_summing_gradients() -> bool:
    """Whether autograd is between nodes, adding up gradients that meet. It orders that work itself."""
    return THREAD.catch_up is not None and not THREAD.catch_up()


def _streams_of(roots: list[Any]) -> dict[Any, Stream]:
    """The stream of each node. A leaf's node is made by its first use, and keeps that stream for life."""
    numbers: dict[Any, int] = {root: root._sequence_nr() for root in roots}
    unvisited = list(numbers)
    while unvisited:
        node = unvisited.pop()
        for following in filter(None, (edge[0] for edge in node.next_functions)):
            own = following._sequence_nr()
            if following not in numbers:
                unvisited.append(following)
            numbers[following] = min(numbers[node], numbers.get(following, own)) if own == _NO_NUMBER else own
    return {node: node.metadata.setdefault(_STREAM, stream_of_node(number)) for node, number in numbers.items()}


def _run_backward(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    with following_the_host():
        return _run_on_streams(original, outputs, *args, **kwargs)


def _run_on_streams(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    engine, lane = functools.partial(original, outputs, *args, **kwargs), current_stream().lane
    if lane is DEFAULT_LANE and not THREAD.switches:
        return engine()
    roots = [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]
    streams = _streams_of(roots := list(filter(None, roots)))
    if THREAD.catch_up is None and all(stream.lane is lane for stream in streams.values()):
        return engine()
    return _BackwardPass(roots, streams).run(engine)


TABLE: Table = {"torch.autograd._engine_run_backward": Wrap(_run_backward)}
