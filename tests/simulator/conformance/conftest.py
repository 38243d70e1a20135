import pytest

from refshard_sim.conformance.worlds import Worlds


@pytest.fixture(scope="module")
def worlds():
    with Worlds() as warm:
        yield warm
