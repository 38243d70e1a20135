"""How torch picks a sharding for an op: schemas, strategies, its utilities, the rules that we ship, and the choice."""

from refshard.ops import rules as rules
from refshard.ops.choice import Choice, propagate_op_sharding, select_min_cost_strategy
from refshard.ops.expand import expand_to_full_mesh_op_strategy, generate_redistribute_costs, replicate_op_strategy
from refshard.ops.registry import register_op_strategy, register_prop_rule
from refshard.ops.schema import DTensorSpec, OpSchema, OpSpec, OpStrategy, OutputSharding, TensorMeta
from refshard.ops.utils import (
    as_list,
    infer_broadcast_dims_map,
    is_tensor_dim_sharded,
    is_tensor_evenly_shardable,
    is_tensor_evenly_shardable_on_dim,
    is_tensor_partial,
    is_tensor_shardable,
    map_placements_after_broadcast,
    normalize_dim,
    normalize_dims,
    prod,
    shift_shard_dims_after_insert,
    shift_shard_dims_after_remove,
)

__all__ = [
    "Choice",
    "DTensorSpec",
    "OpSchema",
    "OpSpec",
    "OpStrategy",
    "OutputSharding",
    "TensorMeta",
    "as_list",
    "expand_to_full_mesh_op_strategy",
    "generate_redistribute_costs",
    "infer_broadcast_dims_map",
    "is_tensor_dim_sharded",
    "is_tensor_evenly_shardable",
    "is_tensor_evenly_shardable_on_dim",
    "is_tensor_partial",
    "is_tensor_shardable",
    "map_placements_after_broadcast",
    "normalize_dim",
    "normalize_dims",
    "prod",
    "propagate_op_sharding",
    "register_op_strategy",
    "register_prop_rule",
    "replicate_op_strategy",
    "select_min_cost_strategy",
    "shift_shard_dims_after_insert",
    "shift_shard_dims_after_remove",
]
