"""Meshes whose ranks are not in ascending order."""

from refshard.cases.layouts import LayoutCase, RedistributeCase
from refshard.defects.dtensor.common import LENGTH_ERRORS, WRONG_LENGTHS, pinned_redistribute
from refshard.defects.dtensor.strided_shards import scatters_unequal_strided_pieces
from refshard.defects.entry import GITHUB, Defect
from refshard.defects.symptom import Failure, as_replayed
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.releases import ALL_RELEASES, get_release


def _moves_pieces_in_an_unsorted_group(case: RedistributeCase) -> bool:
    by_position = [dims for kind, dims in case.collectives if kind in ("all_gather", "reduce_scatter", "all_to_all")]
    return case.src.numel > 0 and not all(map(case.src.mesh.is_ascending, by_position))


def _scatters_in_an_unsorted_group(case: LayoutCase) -> bool:
    layout = case.layout
    splitting = [(mesh_dim,) for order in layout.shard_order for mesh_dim in order]
    if not (case.scatter and layout.numel) or all(map(layout.mesh.is_ascending, splitting)):
        return False
    # Either of these stops torch before any data comes back.
    return get_release().partition_ops >= set(layout.partials.values()) and not scatters_unequal_strided_pieces(case)


ENTRIES = (
    Defect(
        id="unsorted-mesh-collective",
        area="redistribute",
        cause="Slices follow mesh coordinates, but collectives follow sorted ranks, so pieces change places.",
        releases=ALL_RELEASES,
        failures=WRONG_LENGTHS,
        error_pattern=LENGTH_ERRORS,
        symptom=as_replayed("the same blocks, in sorted rank order"),
        pinned=pinned_redistribute((2,), Mesh(ranks=[1, 0]), "S(0)", "R"),
        predicate=_moves_pieces_in_an_unsorted_group,
        upstream=f"{GITHUB}/pull/193224",
    ),
    Defect(
        id="unsorted-mesh-scatter",
        area="layout",
        cause="distribute_tensor scatters pieces in sorted rank order, then trims them by mesh coordinate.",
        releases=ALL_RELEASES,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("each rank has the piece of its place in sorted rank order"),
        pinned=LayoutCase(Layout((2,), Mesh(ranks=[1, 0]), "S(0)"), scatter=True),
        predicate=_scatters_in_an_unsorted_group,
        upstream=f"{GITHUB}/pull/193224",
    ),
)
