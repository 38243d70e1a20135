"""The backward pass. It is made of ordinary ops on `DistArray`s, so a trace lists what it sends."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from refshard.arrays.derivatives import differentiate
from refshard.arrays.dist_array import DistArray, distribute
from refshard.arrays.graph import LEAF, Node, NodeResult
from refshard.arrays.tracing import backward_of
from refshard.errors import InputError
from refshard.redistribute.backward import gradient_layout
from refshard.text import counted, format_shape, quoted


def grad(outputs: Any, inputs: Any, grad_outputs: Any = None) -> tuple[DistArray | None, ...]:
    """Torch's `autograd.grad`: the gradient of each input, or None for one that the outputs do not depend on.

    `outputs` and `inputs` are each an array or a list. `grad_outputs` has the gradient of each output, and may be left
    out for scalars. Gradients keep the placements that the backward ops leave them in.

    >>> import refshard as rs
    >>> x = rs.distribute(np.ones((5, 3)), rs.Mesh(2), "S(0)")
    >>> w = rs.distribute(np.ones((3, 2)), rs.Mesh(2), "R").requires_grad_()
    >>> grad(np.tanh(x @ w).sum(), w)
    (<DistArray 3x2 float64, P(sum) on mesh 2>,)
    """
    sources = [_source_of(array, "input") for array in _listed(inputs)]
    found = _propagate(_seeds(outputs, grad_outputs), set(sources).__contains__)
    return tuple(map(found.get, sources))


def backward(outputs: Any, grad_outputs: Any = None) -> None:
    """Torch's `autograd.backward`: add to the `grad` of every leaf that the outputs depend on."""
    for source, gradient in _propagate(_seeds(outputs, grad_outputs), lambda result: result.node.op == LEAF).items():
        leaf = source.node.result
        with backward_of(LEAF):
            leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient


def _listed(arrays: Any) -> list[Any]:
    return list(arrays) if isinstance(arrays, list | tuple) else [arrays]


def _source_of(array: Any, role: str) -> NodeResult:
    if not isinstance(array, DistArray):
        raise InputError(f"an {role} to differentiate must be a DistArray, not {quoted(array)}.")
    if array.source is None:
        raise InputError(
            f"the {role} {array!r} does not require a gradient. Call .requires_grad_() on a floating input, before "
            "computing with it."
        )
    return array.source


def _seeds(outputs: Any, grad_outputs: Any) -> list[tuple[NodeResult, DistArray]]:
    """Each output's source and gradient. Ranks off a mesh have None for a local tensor, and are passed over."""
    arrays = _listed(outputs)
    is_many = isinstance(outputs, list | tuple)
    given = [None] * len(arrays) if grad_outputs is None else _listed(grad_outputs) if is_many else [grad_outputs]
    if len(given) != len(arrays):
        raise InputError(f"there are {counted(len(given), 'gradient')} for {counted(len(arrays), 'output')}.")
    pairs = [(output, seed) for output, seed in zip(arrays, given) if output is not None or not is_many]
    return [(_source_of(output, "output"), _seed(output, seed)) for output, seed in pairs]


def _seed(output: DistArray, given: Any) -> DistArray:
    if given is None and output.size != 1:
        raise InputError(f"{output!r} is not a scalar. Give its gradient, or sum it first.")
    if not isinstance(given, DistArray):
        whole = np.ones(output.shape) if given is None else np.asarray(given)
        layout = gradient_layout(output.layout)
        if whole.shape != output.shape:
            raise InputError(f"a gradient of shape {format_shape(whole.shape)} does not fit {output!r}.")
        seed = distribute(whole.astype(output.dtype), output.mesh, str(layout), topology=output.topology)
        seed.torch = output.torch
        return seed
    if (given.shape, given.mesh) != (output.shape, output.mesh):
        raise InputError(f"{given!r} cannot be the gradient of {output!r}. Give one of its shape, on its mesh.")
    return given.detach() if given.dtype == output.dtype else given.detach().astype(output.dtype)


def _ancestors(sources: Iterable[NodeResult]) -> list[Node]:
    """Every node that the sources depend on, oldest first."""
    waiting, seen = [source.node for source in sources], set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [source.node for source in node.sources.values()]
    return sorted(seen, key=lambda node: node.sequence_number)


def _propagate(
    seeds: Sequence[tuple[NodeResult, DistArray]], is_wanted: Callable[[NodeResult], bool]
) -> dict[NodeResult, DistArray]:
    """The gradients of the wanted sources. As in torch, the newest op goes first, and nothing unwanted is computed."""
    needed: dict[Node, list[int]] = {}
    for node in _ancestors(source for source, _ in seeds):
        if positions := [at for at, source in node.sources.items() if is_wanted(source) or source.node in needed]:
            needed[node] = positions
    gradients: dict[NodeResult, DistArray] = {}

    def accumulate(source: NodeResult, gradient: DistArray) -> None:
        gradients[source] = gradients[source] + gradient if source in gradients else gradient

    for seed in seeds:
        with backward_of(seed[0].node.op):
            accumulate(*seed)
    for node, positions in reversed(needed.items()):
        results = [NodeResult(node, position) for position in range(len(node.results))]
        arrived = [gradients.get(result) if is_wanted(result) else gradients.pop(result, None) for result in results]
        if any(gradient is not None for gradient in arrived):
            with backward_of(node.op):
                for at, gradient in differentiate(node, arrived, positions).items():
                    accumulate(node.sources[at], gradient)
    return {source: gradient for source, gradient in gradients.items() if is_wanted(source)}
