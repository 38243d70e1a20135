"""A view for processes that something else has launched, such as torchrun."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from refshard.errors import UnavailableError
from refshard_sim.views.caches import share_new_entries, shared_caches
from refshard_sim.views.entering import changes_of, enter, require_linux
from refshard_sim.views.guardian import ENDING_SIGNALS, Guardian
from refshard_sim.views.scratch import Scratch, view_scratch
from refshard_sim.views.view import View


def continue_in_view(job: str, real_folder: Path, command: Sequence[str]) -> View:
    """Return in a child, inside the view that this host's processes of the same `job` share.

    The child writes only `real_folder` for real. This process waits, clears the view away, and exits as the child did.
    """
    require_linux()
    caches = shared_caches(command)
    sys.stdout.flush()
    scratch = view_scratch(job)
    view = View("job", tuple(folder.path for folder in scratch))
    view.create()
    guardian = Guardian(ENDING_SIGNALS)
    if guardian.child:
        _stand_by(guardian, view, scratch, caches)
    for folder in scratch:
        folder.leave()
    enter(view, [*caches, str(real_folder)], ENDING_SIGNALS)
    return view


def _stand_by(guardian: Guardian, view: View, scratch: Sequence[Scratch], caches: Sequence[str]) -> NoReturn:
    guardian.wait()
    try:
        view.check()
        view.check_space()
    except UnavailableError as error:
        print(f"refshard: {error}", file=sys.stderr, flush=True)
        guardian.status = 2
    share_new_entries(changes_of(view), caches)
    for folder in scratch:
        folder.remove()
    guardian.end_like_child()
