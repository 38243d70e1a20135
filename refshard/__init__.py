"""An independent reference model of PyTorch's sharding. It never imports torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # For editors and type checkers, which cannot follow `_HOMES`.
    from refshard import checkpoint as checkpoint
    from refshard import defects as defects
    from refshard import ops as ops
    from refshard import rulecheck as rulecheck
    from refshard import state_dict as state_dict
    from refshard import strategies as strategies
    from refshard.arrays import DistArray as DistArray
    from refshard.arrays import distribute as distribute
    from refshard.arrays import from_locals as from_locals
    from refshard.arrays import trace as trace
    from refshard.arrays.autograd import backward as backward
    from refshard.arrays.autograd import grad as grad
    from refshard.errors import InputError as InputError
    from refshard.errors import InputWarning as InputWarning
    from refshard.errors import RefshardError as RefshardError
    from refshard.errors import UnavailableError as UnavailableError
    from refshard.errors import UnsupportedError as UnsupportedError
    from refshard.layout import Layout as Layout
    from refshard.layout import Mesh as Mesh
    from refshard.layout import Partial as Partial
    from refshard.layout import Placement as Placement
    from refshard.layout import Replicate as Replicate
    from refshard.layout import Shard as Shard
    from refshard.layout import StridedShard as StridedShard
    from refshard.layout import parse_mesh as parse_mesh
    from refshard.layout import parse_shape as parse_shape
    from refshard.layout.patterns import PlacementRules as PlacementRules
    from refshard.layout.specs import ShardMetadata as ShardMetadata
    from refshard.layout.specs import TensorProperties as TensorProperties
    from refshard.models.holdings import layout_model as layout_model
    from refshard.models.model import read_model as read_model
    from refshard.models.modules import placements_of as placements_of
    from refshard.models.move import plan_move as plan_move
    from refshard.models.plan_reads import plan_reads as plan_reads
    from refshard.reads import ChunkStorageMetadata as ChunkStorageMetadata
    from refshard.reads import create_read_items_for_chunk_list as create_read_items_for_chunk_list
    from refshard.redistribute import Collective as Collective
    from refshard.redistribute import Topology as Topology
    from refshard.redistribute import gradient_layout as gradient_layout
    from refshard.redistribute import plan_backward as plan_backward
    from refshard.redistribute import plan_redistribute as plan_redistribute
    from refshard.redistribute import redistribute_cost as redistribute_cost
    from refshard.redistribute.topology_file import load_topology as load_topology
    from refshard.rulecheck import check_rule as check_rule
    from refshard.sharded.sharded_array import LocalShard as LocalShard
    from refshard.sharded.sharded_array import ShardedArray as ShardedArray
    from refshard.sharded.sharding_specs import ChunkShardingSpec as ChunkShardingSpec
    from refshard.sharded.sharding_specs import EnumerableShardingSpec as EnumerableShardingSpec
    from refshard.sharded.sharding_specs import ShardingSpec as ShardingSpec
    from refshard.storage import CheckpointError as CheckpointError
    from refshard.storage import open_checkpoint as open_checkpoint

# Names load on first use, so that a command pays only for the parts of the model that it needs.
_HOMES = {
    "arrays": ("DistArray", "distribute", "from_locals", "trace"),
    "arrays.autograd": ("backward", "grad"),
    "errors": ("InputError", "InputWarning", "RefshardError", "UnavailableError", "UnsupportedError"),
    "layout": (
        "Layout",
        "Mesh",
        "Partial",
        "Placement",
        "Replicate",
        "Shard",
        "StridedShard",
        "parse_mesh",
        "parse_shape",
    ),
    "layout.patterns": ("PlacementRules",),
    "layout.specs": ("ShardMetadata", "TensorProperties"),
    "models.holdings": ("layout_model",),
    "models.model": ("read_model",),
    "models.modules": ("placements_of",),
    "models.move": ("plan_move",),
    "models.plan_reads": ("plan_reads",),
    "reads": ("ChunkStorageMetadata", "create_read_items_for_chunk_list"),
    "redistribute": (
        "Collective",
        "Topology",
        "gradient_layout",
        "plan_backward",
        "plan_redistribute",
        "redistribute_cost",
    ),
    "redistribute.topology_file": ("load_topology",),
    "rulecheck": ("check_rule",),
    "sharded.sharded_array": ("LocalShard", "ShardedArray"),
    "sharded.sharding_specs": ("ChunkShardingSpec", "EnumerableShardingSpec", "ShardingSpec"),
    "storage": ("CheckpointError", "open_checkpoint"),
}
_SUBMODULES = ("checkpoint", "defects", "ops", "rulecheck", "state_dict", "strategies")

__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
