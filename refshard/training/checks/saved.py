from refshard.training.comparison import Outcome
from refshard.training.measuring.measurements import Measurements


def check_saved(measurements: Measurements) -> Outcome:
    return Outcome()
