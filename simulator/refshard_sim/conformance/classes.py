"""The kinds of hard input that a layout can be."""

from refshard.layout import Layout

LAYOUT_CLASSES = ("uneven", "empty", "nested", "strided", "ordered", "partial", "permuted", "flattened", "subset")


def layout_classes(*layouts: Layout) -> set[str]:
    """The classes that any of the layouts belongs to."""
    found = set()
    for layout in layouts:
        mesh = layout.mesh
        shapes = layout.local_shapes[mesh.members]
        holds = {
            "uneven": (shapes != shapes[0]).any(),
            "empty": not shapes.all(),
            "nested": any(sum(split.parts > 1 for split in chain) > 1 for chain in layout.splits),
            "strided": layout.is_strided,
            "ordered": not layout.has_default_order,
            "partial": layout.partials,
            "permuted": mesh.members != sorted(mesh.members),
            "flattened": mesh.flattened,
            "subset": mesh.size < mesh.world_size,
        }
        found |= {name for name, held in holds.items() if held}
    return found
