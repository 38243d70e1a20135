"""A rank of `refshard compare`: the script, with a recorder around it."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from typing import NoReturn

from torch.optim.optimizer import register_optimizer_step_pre_hook

from refshard_sim import standin
from refshard_sim.capture.ops import capture_ops
from refshard_sim.capture.training import randomness
from refshard_sim.capture.training.recorder import Recorder
from refshard_sim.capture.training.settings import Recording
from refshard_sim.ranks.script import Link


class _Launcher:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.has_real_gpu = link.device == "cuda"

    def note_progress(self) -> None:
        self._link.note_progress()

    def complete(self, has_met_choices: bool) -> None:
        self._link.send((has_met_choices, standin.is_used()))

    def stop(self) -> NoReturn:
        self._link.stop()

    def fail(self, error: BaseException) -> NoReturn:
        self._link.fail(error)


@contextlib.contextmanager
def record_rank(link: Link, recording: Recording) -> Iterator[None]:
    """Sends one message, once this rank's record is whole."""
    recorder = Recorder(recording, _Launcher(link))
    recorder.install()
    try:
        yield
    except SystemExit as stop:
        if not stop.code:
            recorder.finish()
        raise
    except Exception:
        recorder.abandon()
        raise
    recorder.finish()


@contextlib.contextmanager
def capture_first_steps(link: Link, limits: tuple[int, int]) -> Iterator[None]:
    """Capture ops as `refshard run` does, with a record's seeds and no dropout, through some optimizer steps."""
    (steps, max_elements), taken = limits, Counter[int]()

    def count(optimizer: object, *_: object) -> None:
        taken[id(optimizer)] += 1
        if taken[id(optimizer)] > steps:
            raise SystemExit

    randomness.seed(int(os.environ["RANK"]))
    randomness.turn_dropout_off()
    register_optimizer_step_pre_hook(count)
    with capture_ops(link, max_elements):
        yield
