"""Each library's own way to save and resume, right and with a planted fault, on the same two ranks and on one."""

from dataclasses import replace

from tests.outside.programs import DRIVERS, Program

_LIBRARIES = {
    "trainer": ("transformers 5.27.1", "optimizer-state"),
    "accelerate": ("accelerate 1.16.0", "settings"),
    "lightning": ("lightning 2.6.6", "settings"),
    "deepspeed": ("deepspeed 0.20.4", "data"),
}

PROGRAMS: dict[str, Program] = {}
for library, (version, cause) in _LIBRARIES.items():
    for nproc in (2, 1):
        plan = "--resume-args=--resume", f"--resume-nproc={nproc}"
        right = Program(version, "scratch", f"{DRIVERS}/resumed/{library}_resumes.py", 2, plan=plan, leaves=(library,))
        PROGRAMS[f"resume-{library}-on-{nproc}"] = right
        PROGRAMS[f"resume-{library}-on-{nproc}-faulty"] = replace(right, args="--fault", verdict="FAIL", cause=cause)
# Nothing is planted here: Lightning saves no generator's state.
PROGRAMS["resume-lightning-dropout"] = replace(
    PROGRAMS["resume-lightning-on-2"], args="--dropout 0.1", verdict="FAIL", cause="random"
)
