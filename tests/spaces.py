"""Every small layout, for the exhaustive laws."""

import itertools

from refshard import Layout


def every_layout(shape, mesh, strided=True, partial=False):
    """All layouts over R, S, SS(·,2), SS(0,3) and optionally P(sum), with each shard order of the unstrided ones."""
    dims = range(len(shape))
    alphabet = ["R", *(f"S({dim})" for dim in dims)]
    alphabet += [*(f"SS({dim},2)" for dim in dims), "SS(0,3)"] if strided and shape else []
    alphabet += ["P(sum)"] if partial else []
    layouts = {}
    for placements in itertools.product(alphabet, repeat=mesh.ndim):
        layout = Layout(shape, mesh, placements)
        orders = (
            [[layout.splits]] if layout.is_strided else [itertools.product(*map(itertools.permutations, layout.splits))]
        )
        for chains in orders[0]:
            layouts[Layout.from_splits(layout.shape, mesh, layout.placements, tuple(chains))] = None
    return list(layouts)
