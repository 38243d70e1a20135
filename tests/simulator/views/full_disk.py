"""Runs `compare` with a small disk for its temporary files, and prints what each way of filling it leads to."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from refshard.errors import RefshardError
from refshard_sim.watch import compare_script
from tests.simulator.views.test_compare import trainer

SCRIPTS = {
    "fits": trainer(),
    "recorder": trainer().replace("Linear(4, 8)", "Linear(4, 2**17)").replace("Linear(8, 2)", "Linear(2**17, 2)"),
    "torch.save": trainer(after="if world > 1: torch.save(torch.ones(2**22), 'last.pt')"),
    "cleaned up": trainer(
        after="try: world > 1 and save_file({'w': torch.ones(2**22)}, 'w')\nfinally: os.system('rm -f w')"
    ),
    "swallowed": trainer(after="world > 1 and os.system('head -c 20M /dev/zero > zeros 2> /dev/null')"),
    "append": trainer(after="world > 1 and open('large', 'a')"),
}

if __name__ == "__main__":
    tempfile.tempdir = sys.argv[1]
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", tempfile.tempdir], check=True)
    Path("large").write_bytes(bytes(2**23))
    outcomes = {}
    for name, script in SCRIPTS.items():
        Path("train.py").write_text(script)
        try:
            outcomes[name] = compare_script("train.py", nproc=2, steps=3).exit_status
        except RefshardError as error:
            outcomes[name] = str(error)
    print(json.dumps(outcomes))
