"""A rank of `refshard compare`: the script, with a recorder around it."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from typing import NoReturn

from torch.optim.optimizer import register_optimizer_step_pre_hook

from refshard_sim import standin
from refshard_sim.bridge.silent_defects import watch_for_silent_defects
from refshard_sim.capture.ops import capture_ops
from refshard_sim.capture.races.watching import watch_order
from refshard_sim.capture.training import randomness, widening
from refshard_sim.capture.training.recorder import TrainingRecorder
from refshard_sim.capture.training.settings import Fact, Lacking, Leg, Met, Recording
from refshard_sim.ranks.script import LauncherLink
from refshard_sim.views import View


class _Launcher:
    def __init__(self, link: LauncherLink, view: View) -> None:
        self._link, self._view, self._pid = link, view, os.getpid()
        self.has_real_gpu = link.device == "cuda"
        self._has_told_of_widening = False

    def note_progress(self) -> None:
        self._link.note_progress()
        self.tell_of_widening()

    def tell_of_widening(self) -> None:
        """Report the first widened dtype at once, since widening may be why this rank later hangs or crashes."""
        if not self._has_told_of_widening and os.getpid() == self._pid and widening.has_widened():
            self._has_told_of_widening = True
            self._link.send(Fact.WIDENED)

    def complete(self, has_met_choices: bool) -> None:
        self.tell_of_widening()
        if has_met_choices:
            self._link.send(Fact.MET_CHOICES)
        if standin.is_used():
            for fact in (Fact.USED_STAND_IN, *map(Lacking, standin.lacking())):
                self._link.send(fact)
        for name in standin.replaced():
            self._link.send(name)
        self._link.send(Fact.COMPLETE)

    def keep_files(self, name: str, is_wanted: bool) -> bool:
        self._link.keep_view(name if is_wanted else None)
        return self._view.snapshot(name) is not None

    def stop(self) -> NoReturn:
        self._link.stop()

    def fail(self, error: BaseException) -> NoReturn:
        self._link.fail(error)


class _OrderListener:
    def __init__(self, link: LauncherLink, recorder: TrainingRecorder) -> None:
        self.next_serial, self.post, self.fault = itertools.count(1).__next__, link.send, link.fail
        self.is_our_own_work = recorder.is_our_own_work


@contextlib.contextmanager
def record_rank(link: LauncherLink, options: tuple[Recording, View]) -> Iterator[None]:
    """Record this rank. It sends the launcher `Fact`s, races, and the names of replaced kernels."""
    recording, view = options
    if recording.is_wide:
        widening.widen()
    launcher = _Launcher(link, view)
    recorder = TrainingRecorder(recording, launcher)
    if recording.watches_order:
        watch_order(_OrderListener(link, recorder))
        watch_for_silent_defects(lambda defect: link.send(Met(defect)))
    recorder.install()
    if recording.leg is Leg.UNINTERRUPTED:
        recorder.interrupt_after_a_save(launcher.keep_files)
    try:
        yield
    except SystemExit as stop:
        if not stop.code:
            recorder.finish()
        raise
    except Exception:
        recorder.abandon()
        raise
    finally:
        launcher.tell_of_widening()
    recorder.finish()


@contextlib.contextmanager
def capture_first_steps(link: LauncherLink, options: tuple[int, int, bool]) -> Iterator[None]:
    """Capture ops as `refshard run` does, with a record's seeds and no dropout, through some optimizer steps."""
    (steps, max_elements, is_wide), taken = options, Counter[int]()

    def count(optimizer: object, *_: object) -> None:
        taken[id(optimizer)] += 1
        if taken[id(optimizer)] > steps:
            raise SystemExit

    if is_wide:
        widening.widen()
    randomness.seed(int(os.environ["RANK"]))
    randomness.turn_dropout_off()
    register_optimizer_step_pre_hook(count)
    with capture_ops(link, max_elements):
        yield
