import tracemalloc

import pytest

from refshard.documents import read_at_most
from refshard.errors import InputError

MIB = 2**20


@pytest.mark.parametrize("size", [0, MIB, 2 * MIB])
def test_a_file_up_to_the_limit_is_read_whole(tmp_path, size):
    content = bytes(range(256)) * (size // 256)
    (tmp_path / "file").write_bytes(content)
    assert read_at_most(tmp_path / "file", 2 * MIB) == content


def test_one_byte_past_the_limit_is_refused(tmp_path):
    (tmp_path / "file").write_bytes(bytes(2 * MIB + 1))
    with pytest.raises(InputError, match="above the limit of 2 MiB"):
        read_at_most(tmp_path / "file", 2 * MIB)


def test_a_small_file_takes_little_memory_whatever_the_limit(tmp_path):
    (tmp_path / "file").write_bytes(b"{}")
    tracemalloc.start()
    try:
        read_at_most(tmp_path / "file", 256 * MIB)
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()
