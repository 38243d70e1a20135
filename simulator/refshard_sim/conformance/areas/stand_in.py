"""Area `stand-in`: small programs whose outcome on CUDA and NCCL the stand-in claims to know.

A case is the name of a function in `bridge.cuda_claims`. On a real GPU, a divergence is a fault of the stand-in's.
"""

import ast
import contextlib
import functools
import time
from collections.abc import Callable
from importlib.resources import files

from hypothesis import strategies as st

from refshard.releases import Release
from refshard_sim.conformance.area import Area, run_case
from refshard_sim.conformance.check import Check, Side
from refshard_sim.conformance.report import AreaReport, Divergence
from refshard_sim.conformance.worlds import CaseNotRunError, StandInWorlds, Worlds

_MODULE = "cuda_claims"
_RANKS = {"cuda": 1, "nccl": 2}
"""By the first word of a program's name."""
_MAIN = """

if __name__ == "__main__":  # torchrun --nproc-per-node {ranks} THIS_FILE
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())
    {name}()
"""


@functools.cache
def _source() -> tuple[str, dict[str, str]]:
    """What the programs share, and each one's text. It is read and not imported, to keep torch out of the parent."""
    text = files("refshard_sim.bridge").joinpath(f"{_MODULE}.py").read_text(encoding="utf-8")
    functions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    programs = [node for node in functions if node.name.partition("_")[0] in _RANKS]
    shared = "\n".join(text.splitlines()[: programs[0].lineno - 1])
    return shared, {node.name: ast.get_source_segment(text, node) or "" for node in programs}


class StandInArea(Area[str]):
    name = "stand-in"
    classes = tuple(_RANKS)

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[str]:
        return st.sampled_from(list(_source()[1]))

    def world_size(self, case: str) -> int:
        return _RANKS[case.partition("_")[0]]

    def classify(self, case: str) -> set[str]:
        return {case.partition("_")[0]}

    def check(self, case: str, check: Check) -> None:
        if check.backend != "nccl":
            raise CaseNotRunError(f"{check.worlds.world(check.world_size)}: they are about NCCL")
        check.on_ranks(f"bridge.{_MODULE}:{case}", side=Side.BEHAVIOUR)

    def script(self, case: str, release: Release) -> str:
        shared, programs = _source()
        return f"{shared}\n{programs[case]}\n{_MAIN.format(ranks=self.world_size(case), name=case)}"

    def run(self, worlds: Worlds, release: Release, advance: Callable[[], None]) -> AreaReport:
        """Each program once, however many cases were asked for. With no GPUs asked for, on the stand-in."""
        report, started = AreaReport(dict.fromkeys(self.classes, 0)), time.monotonic()
        with StandInWorlds() if worlds.device == "cpu" else contextlib.nullcontext(worlds) as ranks:
            for case in _source()[1]:
                try:
                    check = run_case(self, case, ranks, release)
                except CaseNotRunError as error:
                    report.not_run[str(error)] += 1
                    continue
                report.record(check, self.classify(case))
                if check.unexcused:
                    report.divergences.append(Divergence(case, check.unexcused, self.script(case, release)))
                advance()
            report.ran_on = {size: ranks.world(size) for size in report.worlds}
        report.seconds = round(time.monotonic() - started, 2)
        return report


AREA = StandInArea()
