"""A case's reproducer: the text of `program`, less what the case never runs."""

from collections.abc import Sequence
from typing import Any

from refshard.cases.training import Block, Net, Plan, TrainingCase
from refshard_sim.conformance.excerpt import Excerpt
from refshard_sim.conformance.scripts import script
from refshard_sim.conformance.worlds import BOTH_BACKENDS

_MODULES = ("modules", "parallel", "trainer", "saving", "comparing")
_ENTRY = "wrong_weights"
_ROLES = {TrainingCase: "case", Net: "net", Block: "block", Plan: "plan"}


def reproducer(case: TrainingCase) -> str:
    values: dict[str, Sequence[object]] = {"case": [case], "net": [case.net], "block": case.net.blocks}
    values["plan"] = [*case.plans, Plan()]
    excerpt = Excerpt([f"conformance.training.program.{name}" for name in _MODULES], _ENTRY, values)

    def written(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(written, value))}]"
        if type(value) not in _ROLES:
            return repr(value)
        role = _ROLES[type(value)]
        fields = (f"{name}={written(getattr(value, name))}" for name in dir(value) if f"{role}.{name}" in excerpt.used)
        return f"Fields({', '.join(fields)})"

    body = [
        f"case = {written(case)}",
        f"plans = {written(tuple(case.plans))}",
        f"dense = {written(Plan())}",
        f"make_mesh = lambda sizes, names: init_device_mesh({case.device!r}, sizes, mesh_dim_names=names)",
        f'expect("weights that differ from one rank\'s", [], list({_ENTRY}(case, plans, dense, make_mesh, folder)))',
    ]
    imports = ["from types import SimpleNamespace as Fields", "from torch.distributed import init_device_mesh"]
    is_on_gpus = case.device == "cuda"
    return script(
        case.plan.world_size,
        ["torch.cuda.set_device(rank)", *body] if is_on_gpus else body,
        [*imports, *excerpt.imports],
        excerpt.definitions,
        BOTH_BACKENDS if is_on_gpus else "gloo",
    )
