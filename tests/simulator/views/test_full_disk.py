import errno
import json
import os
import subprocess
import sys

import pytest

from refshard.errors import CheckerError, FullDiskError, own_faults


@pytest.mark.long
def test_a_full_disk_says_so_wherever_it_strikes(disk):
    """In a user namespace, where anyone may mount a small disk."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this process may not make a namespace")
    command = [*unshare, sys.executable, "-m", "tests.simulator.views.full_disk", disk.outside]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    outcomes = json.loads(subprocess.check_output(command, env=environment))
    assert outcomes.pop("fits") == 0
    assert {name: outcome for name, outcome in outcomes.items() if "is full" not in str(outcome)} == {}
    assert str(disk.work / "large") in outcomes["append"]


@pytest.mark.parametrize(
    ("message", "expected"), [(f"I/O error: {os.strerror(errno.EDQUOT)}", FullDiskError), ("other", CheckerError)]
)
def test_a_full_disk_is_no_fault_of_ours(message, expected):
    with pytest.raises(expected), own_faults("while writing"):
        raise RuntimeError(message)
