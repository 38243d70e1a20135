"""Recording a rank's DTensor ops, collectives, saves and loads, and the order of its work."""

import contextlib
from collections.abc import Iterator

from refshard_sim.bridge.checkpoint_taps import tap_checkpoints
from refshard_sim.bridge.fsdp_taps import tap_fsdp
from refshard_sim.bridge.interception import Interception
from refshard_sim.bridge.silent_defects import watch_for_silent_defects
from refshard_sim.capture.races.watching import watch_order_in_a_mode
from refshard_sim.capture.recorder import OpRecorder
from refshard_sim.capture.sink import RecordBuffer, Sink


@contextlib.contextmanager
def capture_ops(sink: Sink, max_elements: int) -> Iterator[None]:
    """Record what this thread does inside the block, with the values of tensors of up to `max_elements`.

    Torch stays patched afterwards, so a process captures once.
    """
    recorder = OpRecorder(RecordBuffer(sink), max_elements)
    tracker, ops = watch_order_in_a_mode(recorder)
    interception = Interception(recorder, max_elements, ops.run)
    tap_fsdp(recorder)
    tap_checkpoints(recorder, interception.muted)
    failure, met = None, list[str]()
    watch_for_silent_defects(met.append)
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        interception.stop()
        tracker.stop()
        recorder.finish(failure, tuple(met))
