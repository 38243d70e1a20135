"""Broadcasting a full state dict into each rank's sharded one."""

from collections.abc import Callable
from typing import Any

from refshard.cases.state import StateDictCase, TensorCase
from refshard.defects.dtensor.strided_shards import LATE_SHARD, has_wrong_strided_boxes
from refshard.defects.entry import Defect, Reach
from refshard.defects.state_dict.common import PAIR, distributed
from refshard.defects.symptom import Failure, as_replayed
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.shard_order import encode_order, strided_differs_from_order
from refshard.releases import ALL_RELEASES, until

_MISFIT = "must match the size of tensor|doesn't match the broadcast shape"


def _broadcasts(test: Callable[[TensorCase, Any], bool]) -> Callable[[StateDictCase], bool]:
    """`test` takes a full tensor, and the local value under its key or None."""
    return lambda case: (
        case.operation == "broadcast"
        and any(
            isinstance(full, TensorCase) and bool(full.shape) and test(full, (case.other or {}).get(key))
            for key, full in case.state.items()
        )
    )


def _broadcasts_into(test: Callable[[Layout], bool]) -> Callable[[StateDictCase], bool]:
    return _broadcasts(
        lambda _, local: isinstance(local, TensorCase) and local.layout is not None and test(local.layout)
    )


def _is_not_its_box(layout: Layout) -> bool:
    return not encode_order(layout).is_box.all() or (
        not layout.has_default_order and strided_differs_from_order(layout)
    )


ENTRIES = (
    Defect(
        id="broadcast-memory-order",
        area="state-dict",
        cause="_broadcast_state_dict sends a tensor in memory order, which other ranks read as row-major.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("on every rank but the first, the tensor's memory read as row-major"),
        pinned=StateDictCase(2, "broadcast", {"w": TensorCase((2, 2), memory_order=(1, 0))}, {"w": TensorCase((2, 2))}),
        predicate=_broadcasts(lambda full, local: local is not None and full.is_reordered(full.shape)),
        upstream="https://github.com/NVIDIA/physicsnemo/pull/1614",
    ),
    Defect(
        id="broadcast-strided",
        area="state-dict",
        cause="_broadcast_state_dict fills a strided shard from one box, which holds its neighbours' elements.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA, Failure.ERROR),
        error_pattern=_MISFIT,
        symptom=as_replayed("the elements of the box that starts at the shard's first index"),
        pinned=StateDictCase(2, "broadcast", {"w": TensorCase((4,))}, {"w": distributed(4, Mesh(2), "SS(0,2)")}),
        predicate=_broadcasts_into(_is_not_its_box),
    ),
    Defect(
        id="broadcast-strided-offsets",
        area="state-dict",
        cause="_broadcast_state_dict cuts FSDP2 over tensor parallelism as if it were an even two-level split.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA, Failure.ERROR),
        error_pattern=f"{_MISFIT}|{LATE_SHARD}",
        symptom=as_replayed("the elements of the box of an even split"),
        pinned=StateDictCase(
            4, "broadcast", {"w": TensorCase((6,))}, {"w": distributed(6, Mesh((2, 2)), "S(0)[1],S(0)[0]")}
        ),
        predicate=_broadcasts_into(has_wrong_strided_boxes),
    ),
    Defect(
        id="broadcast-partial",
        area="state-dict",
        cause="_broadcast_state_dict gives every rank of a Partial sum the whole value, which multiplies it.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("the whole value as every term"),
        pinned=StateDictCase(2, "broadcast", {"w": PAIR}, {"w": distributed(2, Mesh(2), "P(sum)")}),
        predicate=_broadcasts_into(lambda layout: any(layout.mesh.shape[dim] > 1 for dim in layout.partials)),
    ),
    Defect(
        id="broadcast-off-mesh",
        area="state-dict",
        cause="_broadcast_state_dict copies the whole tensor into the empty shard of a rank that is off the mesh.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern=_MISFIT,
        pinned=StateDictCase(
            2,
            "broadcast",
            {"w": TensorCase((2, 2))},
            {"w": TensorCase((2, 2), layout=Layout((2, 2), Mesh(1, world_size=2), "R"))},
        ),
        predicate=_broadcasts_into(lambda layout: layout.mesh.size < layout.mesh.world_size),
    ),
    Defect(
        id="broadcast-offload-absent",
        area="state-dict",
        cause="With cpu_offload, _broadcast_state_dict fails on a tensor that the local state dict does not want.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="KeyError|'NoneType' object has no attribute 'cpu'",
        pinned=StateDictCase(1, "broadcast", {"w": PAIR}, {}, options=("cpu_offload",)),
        predicate=lambda case: "cpu_offload" in case.options and _broadcasts(lambda _, local: local is None)(case),
    ),
)
