"""Making an `AtenCall` on real DTensors."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial
from torch.utils._pytree import tree_map_only

from refshard.cases.aten import AtenCall, Constant, TensorArgument
from refshard.dtypes import DTYPES, Array
from refshard.layout import Layout, Mesh, Placement, Replicate
from refshard_sim.bridge.convert import from_torch_placement, to_torch
from refshard_sim.bridge.dtensors import spec_of
from refshard_sim.bridge.op_facts import find_op, leaves
from refshard_sim.bridge.private import private

CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_MOST_REMEMBERED = 4096
_remembered: dict[object, tuple[Any, Exception | None]] = {}


def plain_argument(value: Any) -> Any:
    """An argument that is no tensor, as an `AtenCall` holds it."""
    if isinstance(value, CONSTANTS):
        return Constant(str(value).removeprefix("torch."))
    return str(value) if isinstance(value, torch.device) else value


@functools.lru_cache(maxsize=64)
def _spec(layout: Layout, dtype: str, mesh: Any, memory_order: tuple[int, ...] | None = None) -> Any:
    return spec_of(layout, dtype, mesh, as_strided=True, memory_order=memory_order)


def as_dtensor(operand: TensorArgument, shard: Array, mesh: Any) -> DTensor:
    """The operand, on a rank that holds `shard`. Unlike what numpy has seen, a clone can be resized as `out=`."""
    spec = _spec(operand.layout, operand.dtype, mesh, operand.memory_order)
    return DTensor(_stored_as(operand, shard), spec, requires_grad=False)


def _stored_as(operand: TensorArgument, values: Array) -> torch.Tensor:
    tensor, order = to_torch(values).clone(), operand.memory_order
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor) if order else tensor


def takes_its_strides(call: AtenCall) -> bool:
    """Whether on whole tensors the op gives what it gives on contiguous ones."""

    def results(tensor_for: Callable[[TensorArgument], torch.Tensor]) -> list[Any]:
        op, args, kwargs = bound(call, tensor_for)
        return [leaf for leaf in leaves(op(*args, **kwargs)) if torch.is_tensor(leaf)]

    try:
        plain = results(lambda operand: to_torch(operand.array).clone())
        torch.testing.assert_close(results(lambda operand: _stored_as(operand, operand.array)), plain, equal_nan=True)
    except (AssertionError, RuntimeError, IndexError):
        return False
    return True


def bound(
    call: AtenCall, tensor_for: Callable[[TensorArgument], torch.Tensor]
) -> tuple[Any, list[Any], dict[str, Any]]:
    """The op, with its positional and keyword arguments as the dispatcher would hand them on."""
    op, args, kwargs = find_op(call.op), [], {}
    assert op is not None
    given = {name: _for_torch(value) for name, value in call.map_operands(tensor_for).arguments.items()}
    for parameter in op._schema.arguments:
        if not given:
            break
        if not parameter.kwarg_only:
            args.append(given.pop(parameter.name, parameter.default_value))
        elif parameter.name in given:
            value = given.pop(parameter.name)
            kwargs[parameter.name] = torch.device(value) if parameter.name == "device" and value else value
    return op, args, kwargs


def _for_torch(value: Any) -> Any:
    return getattr(torch, value.name) if isinstance(value, Constant) else value


def forget_strategies() -> None:
    """Empty torch's caches of sharding strategies, so that a call's result does not depend on earlier calls."""
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()


@contextlib.contextmanager
def remembering_shapes() -> Iterator[None]:
    """Have torch work out once what depends on an op's shapes alone, and not again for each way to place them."""
    propagator = DTensor._op_dispatcher.sharding_propagator
    with contextlib.ExitStack() as stack:
        for owner, name in (
            (propagator, "_propagate_tensor_meta_non_cached"),
            (getattr(propagator, "decomp_strategy", None), "_propagate_through_decomp"),
        ):
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, _remembering(getattr(owner, name))))
        yield


def _remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    spec = private("tensor._dtensor_spec:DTensorSpec")

    def remembered(schema: Any, *rest: Any) -> Any:
        arguments = tree_map_only(spec, lambda found: found.tensor_meta, (schema.args_schema, schema.kwargs_schema))
        key = function.__name__, schema.op, repr(arguments), rest
        if key not in _remembered:
            if len(_remembered) > _MOST_REMEMBERED:
                _remembered.clear()
            try:
                _remembered[key] = function(schema, *rest), None
            except Exception as error:
                _remembered[key] = None, error.with_traceback(None)
        result, refusal = _remembered[key]
        if refusal:
            raise refusal
        return result

    return remembered


def strategy_depends_on_rank(op: Any) -> bool:
    """Whether the strategy that torch caches for an op holds the sizes of this rank's shard."""
    propagator = DTensor._op_dispatcher.sharding_propagator
    return op in propagator.op_to_shape_and_stride_idx or op in getattr(propagator, "op_to_scalar_shape_adjuster", ())


def has_own_handler(op: Any) -> bool:
    """Whether DTensor runs an op by code of its own, which may communicate, and not by a sharding rule."""
    return op in DTensor._op_dispatcher._custom_op_handlers or op is torch.ops.aten.equal.default


@contextlib.contextmanager
def redistributing_with(wrapper: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Have ops move their operands with `wrapper(torch's function, shard, source spec, target spec)`."""
    dispatch, redistribute = private("tensor._dispatch"), private("tensor._redistribute")
    name = "redistribute_local_tensor"
    moved = functools.partial(wrapper, getattr(dispatch, name))
    with mock.patch.object(dispatch, name, moved), mock.patch.object(redistribute, name, moved):
        yield


@functools.cache
def _mesh_without_groups(mesh: Mesh) -> Any:
    return DeviceMesh("cpu", torch.tensor(mesh.ranks.tolist()), _init_backend=False)


@contextlib.contextmanager
def posing_as(rank: int, mesh: Mesh) -> Iterator[Any]:
    """A mesh that cannot communicate, on which this process has the place of `rank`."""
    posed = _mesh_without_groups(mesh)
    posed._coordinate_on_dim = mesh.coordinate(rank)
    with mock.patch.multiple(dist, get_rank=lambda group=None: rank, get_world_size=lambda group=None: mesh.size):
        yield posed


def is_plain_move(source: Any, target: Any) -> bool:
    """Whether a redistribute makes no Partial, except an ordinary one from a replica."""
    pairs = zip(source.placements, target.placements)
    return all(old == new or (old.is_replicate() and type(new) is Partial) for old, new in pairs if new.is_partial())


def decompositions_traced(call: AtenCall) -> int:
    """How often torch would trace the op's decomposition: with no rule, once for each way to place the operands."""
    op, propagator = find_op(call.op), DTensor._op_dispatcher.sharding_propagator
    rules = (
        propagator.op_strategy_funcs,
        propagator.op_to_rules,
        getattr(propagator, "op_single_dim_strategy_funcs", ()),
    )
    can_decompose = hasattr(propagator, "decomp_strategy") and propagator.decomp_strategy.has_decomp(op)
    if not can_decompose or any(op in rule for rule in rules):
        return 0
    layouts = [operand.layout for operand in call.operands]
    partials = {reduce_op for layout in layouts for reduce_op in layout.partials.values()}
    kinds_of_shard = any(any(layout.splits) for layout in layouts) + any(
        not layout.has_default_order for layout in layouts
    )
    return math.prod(1 + len(partials) + kinds_of_shard * max(layout.ndim, 1) for layout in layouts)


class _Offered(BaseException):
    """Leaves torch's dispatch with the strategies that it was about to choose from."""


def offered_placements(call: AtenCall) -> list[tuple[Placement, ...]]:
    """For a call on a 1-D mesh: each way to place the operands that torch's rule says it can run the op on."""
    propagation = private("tensor._sharding_prop")
    if not hasattr(propagation, "_select_min_cost_strategy"):
        return []
    select = propagation._select_min_cost_strategy

    def intercept(strategy: Any, *args: Any, **kwargs: Any) -> Any:
        if strategy.strategies and strategy.mesh == mesh:  # Decompositions are traced on another mesh.
            raise _Offered(strategy.strategies)
        return select(strategy, *args, **kwargs)

    def empty(operand: TensorArgument) -> DTensor:
        return as_dtensor(operand, np.zeros(operand.layout.local_shape(0), DTYPES[operand.dtype]), mesh)

    with posing_as(0, call.mesh) as mesh, mock.patch.object(propagation, "_select_min_cost_strategy", intercept):
        op, args, kwargs = bound(call, empty)
        dispatcher = DTensor._op_dispatcher
        try:
            schema = dispatcher.unwrap_to_op_info(op, tuple(args), kwargs).schema
            dispatcher.sharding_propagator.propagate_op_sharding_non_cached(schema)
        except _Offered as offered:
            return [_row(strategy, len(call.operands)) for strategy in offered.args[0]]
        except Exception:  # The call itself is checked too, which reports the refusal.
            return []
    return []


def _row(strategy: Any, operands: int) -> tuple[Placement, ...]:
    """The operands' placements in one strategy. Some rules leave out `out=`, which is then placed as the result is."""
    results = [spec for spec in leaves(strategy.output_specs) if spec is not None]
    specs = [spec for spec in strategy.input_specs or () if spec is not None] + results * operands
    placements = [spec.placements[0] for spec in specs[:operands]]
    is_special = [placement.is_partial() and type(placement) is not Partial for placement in placements]
    return tuple(
        Replicate() if special else from_torch_placement(placement)
        for placement, special in zip(placements, is_special)
    )
