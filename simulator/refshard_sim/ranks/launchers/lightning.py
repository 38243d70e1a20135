"""Lightning, which starts no ranks where it finds torchrun's variables, but refuses any other number than its own."""

import re

_OTHER_COUNT = re.compile(
    r"You set `devices=(?P<devices>\d+)` and `num_nodes=(?P<nodes>\d+)` in Lightning, but the product"
    r"|You requested gpu: \[(?P<gpus>\d+(, \d+)+)\]"
)


def other_count(error: str) -> str | None:
    """What to do, if this is Lightning's refusal. That is no fault of the script's."""
    if not (found := _OTHER_COUNT.search(error)):
        return None
    nodes, devices = int(found["nodes"] or 1), int(found["devices"] or found["gpus"].count(",") + 1)
    options = f"--nproc {nodes * devices}" + (f" --nnodes {nodes}" if nodes > 1 else "")
    return (
        f"Lightning is set up for another number of ranks than this run has. Its own takes {options}, and the "
        "reference of a comparison takes one rank. So use devices='auto', or change the argument that counts them "
        "with --reference-set."
    )
