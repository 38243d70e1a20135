"""The cases of data/cases.json as plain scripts: a finding at the right line where torch errs, and none elsewhere."""

import json
import re
from pathlib import Path

import pytest
import torch

CASES = [
    case
    for case in json.loads((Path(__file__).parents[2] / "data/cases.json").read_text())
    if case["kind"] in ("op", "redistribute", "from_local")
]
OPS = {
    "view": ["y = x.view({})"],
    "mean": ["y = x.mean()"],
    "max": ["y = x.max()"],
    "long": ["y = x.long()"],
    "add": ["y = x + {}"],
    "mul_each": ["y = x * {}", "y = x * {}"],
    "sum_item": ["y = x.sum()", "print(y.item())"],
    "max_indices": ["y = x.max({}).indices"],
    "zero_prefix_in_place": ["y = x", "x[:{}].zero_()"],
    "fill_in_place": ["y = x.fill_({})"],
    "clone_then_fill": ["y = x.clone().fill_({})"],
    "flatten_then_redistribute": ["y = x.flatten().redistribute(placements={})"],
}
# For each case that torch 2.13 gets wrong: the finding's kind, and its step among the case's own.
WRONG = {
    "flattened-mesh-gather": ("wrong-value", 0),
    "partial-item": ("partial-read", 1),
    "write-through-slice": ("lost-write", 1),
    "from-local-inferred-shape": ("metadata-differs", 0),
    "from-local-non-chunk": ("wrong-shape", 0),
    "max-with-empty-shard": ("error", 0),
    "strided-to-other-mesh-dim": ("wrong-shape", 0),
    "strided-torch-only-round-trip": ("wrong-shape", 1),
    "partial-fill": ("wrong-value", 0),
    "partial-kind-change": ("error", 0),
}
NOT_TORCHS_FAULT = {"from-local-inferred-shape", "from-local-non-chunk", "partial-kind-change"}


def placements(notation):
    text = re.sub(r"SS\((\d),(\d)\)", r"_StridedShard(\1, split_factor=\2)", ", ".join(notation))
    text = re.sub(r"\bS\(", "Shard(", re.sub(r"\bR\b", "Replicate()", text))
    return "[" + re.sub(r"\bP\((\w+)\)", r"Partial('\1')", text) + "]"


def from_local(tensor, **options):
    if tensor["global_shape"]:
        options |= {"shape": tuple(tensor["global_shape"]), "stride": torch.empty(tensor["global_shape"]).stride()}
    local = f"torch.tensor({tensor['locals']}[rank], dtype=torch.float64)"
    if tensor["global_shape"] and len(tensor["global_shape"]) > 1:
        local += f".reshape(-1, {max(len(each[0]) for each in tensor['locals'] if each)})"
    return f"x = y = DTensor.from_local({local}, grid, {placements(tensor['placements'])}, **{options})"


def script_of(case):
    """The lines that set a case up, and its own steps."""
    inputs = case["inputs"]
    names = ("a", "b")[: len(inputs["mesh_shape"])]
    setup = [f"grid = init_device_mesh('cpu', {tuple(inputs['mesh_shape'])}, mesh_dim_names={names})"]
    setup += ["grid._flatten()"] if inputs.get("flatten_mesh_first") else []
    if case["kind"] == "from_local":
        return setup, [from_local(inputs, run_check=inputs["run_check"])]
    if case["kind"] == "redistribute":
        steps = [f"y = y.redistribute(placements={placements(step)})" for step in inputs["steps"]]
        return [*setup, from_local(inputs["tensor"])], steps
    args = [placements(each) if "redistribute" in inputs["op"] else each for each in inputs["args"]]
    return [*setup, from_local(inputs["tensors"][0])], "\n".join(OPS[inputs["op"]]).format(*args).split("\n")


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the expected findings are those of torch 2.13")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_reported_case(case, watch):
    assert (case["id"] in WRONG) == (case["torch"]["2.13.0"]["status"] != "right")
    setup, steps = script_of(case)
    if case["id"] in WRONG:
        kind, step = WRONG[case["id"]]
        steps[step] += f"  # <- {kind}"
    report = watch("\n".join([*setup, *steps, "y.full_tensor()"]))
    assert any(finding.known for finding in report.findings) == (case["id"] in WRONG.keys() - NOT_TORCHS_FAULT)
    assert report.findings or report.share_checked() == report.share_checked("redistribute") == 1
