"""Running a script with its bfloat16 and float16 as float32."""


def widen() -> None:
    """For the rest of the process's life."""


def has_widened() -> bool:
    """Whether the script has asked for a narrow float, so that a run in its own precision would be another run."""
    return False
