import numpy as np
import pytest

from refshard import InputError, Mesh, checkpoint, distribute
from refshard import state_dict as sd

MESH = Mesh((2, 3), names=("dp", "tp"))
WHOLE = np.arange(35.0).reshape(7, 5)


def weight(placement):
    return distribute(WHOLE, MESH["tp"], placement)


@pytest.mark.parametrize("tensor", [WHOLE, WHOLE[:0], weight("S(0)"), weight("S(1)"), weight("R")])
def test_the_built_in_hooks_round_trip_and_their_chunks_can_be_saved(tensor):
    extension, is_plain = sd.DTensorExtensions(), isinstance(tensor, np.ndarray)
    sd.check_extension(extension, tensor, MESH)
    if is_plain:
        sd.check_extension(None, tensor, MESH)
    chunked = sd.ext_chunk_tensor(tensor, 2, 1, [0, 3] if is_plain else MESH, extension)
    target = {"w": np.zeros(tensor.shape)}
    checkpoint.load(target, checkpoint.save({"w": chunked}))
    assert np.array_equal(target["w"], WHOLE[: tensor.shape[0]])


@pytest.mark.parametrize(
    ("hook", "fault", "message"),
    [
        (
            "post_unflatten_transform",
            lambda result: result.redistribute("R"),
            "post_unflatten_transform: the result is",
        ),
        ("chunk_tensor", lambda result: result.full(), "not a ShardedArray"),
        ("pre_load_state_dict_transform", lambda result: (result[0], result[1][::-1]), r"ranks \[0, 3\] load"),
        (
            "chunk_dtensor",
            lambda result: distribute(-result.full(), MESH, result.placements),
            r"-0.0 at index \(0, 0\)",
        ),
        ("all_gather_dtensor", lambda result: result[::-1], "rank 0's gathered tensor is 1x5"),
    ],
)
def test_a_broken_hook_is_named(hook, fault, message):
    right = getattr(sd.DTensorExtensions, hook)
    broken = type("Broken", (sd.DTensorExtensions,), {hook: lambda *arguments: fault(right(*arguments))})
    with pytest.raises(sd.ExtensionError, match=message):
        sd.check_extension(broken(), weight("S(0)"), MESH)


def test_devices_go_round_each_node():
    chunked = sd.ext_chunk_tensor(sd.place(WHOLE, "cuda:0"), 4, 2)
    assert [shard.metadata.device for shard in chunked.shards] == ["cuda:0", "cuda:1", "cuda:0", "cuda:1"]


def test_torchs_rank_argument_is_explained():
    with pytest.raises(InputError, match="take no rank"):
        sd.ext_chunk_dtensor(WHOLE, 0)
    with pytest.raises(InputError, match="take no rank"):
        sd.ext_chunk_tensor(WHOLE, 0, 4)
