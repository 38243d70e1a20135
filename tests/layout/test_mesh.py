import pickle

import pytest

import refshard as rs


def test_sub_meshes_stay_in_the_world_and_keep_their_flattening():
    mesh = rs.Mesh((2, 2, 2), names=("pp", "dp", "tp")).flatten("dp", "tp")
    assert (mesh["tp"].members, mesh.submesh("pp", rank=3).members, mesh["tp"].world_size) == ([0, 1], [3, 7], 8)
    assert (mesh["dp", "tp"].flattened, mesh["pp", "tp"].flattened) == (((0, 1),), ())
    assert mesh != rs.Mesh((2, 2, 2), names=("pp", "dp", "tp"))


def test_results_are_indexed_by_global_rank():
    layout = rs.Layout((5,), rs.Mesh(ranks=[3, 0]), "S(0)")
    assert (layout.local_shapes.tolist(), layout.offsets.tolist()) == ([[2], [0], [0], [3]], [[3], [0], [0], [0]])
    assert [len(layout.indices(rank)[0]) for rank in (1, 3, 9)] == [0, 3, 0]
    assert rs.Layout((4, 6), rs.Mesh(2), "S(0)").local_strides((1, 4)).tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rs.Mesh((2, 2), ranks=[[0, 1], [1, 2]]), "rank 1 is on the mesh more than once"),
        (lambda: rs.Mesh((2, 2), ranks=[0, 1, 2]), "Give 4 ranks"),
        (lambda: rs.Mesh(ranks=[[0, 1], [2]]), "rectangular"),
        (lambda: rs.Mesh(ranks=[-1, 0]), "from 0 to"),
        (lambda: rs.Mesh(4, world_size=3), "must hold rank 3"),
        (lambda: rs.Mesh((2.0, 2)), "must be an integer"),
        (lambda: rs.Mesh((2, 2), names=("dp", "tp"))["tpp"], "Did you mean 'tp'"),
        (lambda: rs.Mesh((2, 2)).flatten(1, 0), "in the mesh's order"),
        (lambda: rs.Mesh(4).coordinate(4), "Use 0 to 3"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(rs.InputError, match=message):
        build()


def test_a_pickle_keeps_the_mesh_and_drops_its_caches():
    for mesh in (rs.Mesh((64, 64), names=("dp", "tp")).flatten(), rs.Mesh(ranks=[[3, 1], [5, 0]], world_size=8)):
        assert mesh.on_mesh.any() and pickle.loads(pickle.dumps(mesh)) == mesh
        assert len(pickle.dumps(mesh)) < 200
