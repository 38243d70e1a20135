"""Running a script with its bfloat16 and float16 as float32.

Every narrow tensor is really float32, and is labelled with the dtype that it stands for. The script is told the label,
so it takes its usual branches, and a cast copies just where it would have. Kernels and our recorder see float32.
"""

from refshard_sim.bridge import nominal_dtypes
from refshard_sim.capture.training.widening.bits import set_storage
from refshard_sim.capture.training.widening.defaults import widen_defaults
from refshard_sim.capture.training.widening.mode import WideningMode
from refshard_sim.capture.training.widening.norms import sum_norms_in_stages
from refshard_sim.standin.patching import Wrap, apply


def widen() -> None:
    """Widen narrow floats for the rest of the process's life."""
    nominal_dtypes.DEMAND.start()
    widen_defaults()
    sum_norms_in_stages()
    apply({"torch.Tensor.set_": Wrap(set_storage)})
    nominal_dtypes.widen_declared_dtypes()
    nominal_dtypes.label_across_processes()
    nominal_dtypes.label_gradients_of_functions()
    nominal_dtypes.keep_mode_everywhere(WideningMode())


def has_widened() -> bool:
    """Whether the script has asked for a narrow float, so that a run in its own precision would be another run."""
    return nominal_dtypes.DEMAND.is_anywhere
