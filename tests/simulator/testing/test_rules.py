import pytest
import torch

import refshard as rs
from refshard_sim.testing.rules import check_rule

LINE = [rs.Mesh(4)]


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (torch.mean, "S(0) -> P(avg)"),
        (lambda x: x + 1, "P(sum) -> P(sum)"),
        (torch.Tensor.long, "P(sum) -> P(sum)"),
        (torch.argmax, "S(0) -> P(max)"),
    ],
)
def test_refutes_a_claim_about_a_torch_function(function, rule):
    assert "but the dense result is" in str(check_rule(function, rule))


def test_accepts_a_right_claim():
    assert check_rule(torch.mm, "S(1),S(0) -> P(sum)", max_cases=60) is None


def test_accepts_torchs_rule_for_mm():
    assert check_rule(torch.ops.aten.mm.default, shapes=["mk", "kn"], meshes=LINE, max_cases=20) is None


def test_refutes_torchs_rule_for_fill():
    found = check_rule(lambda x: x.fill_(2), meshes=LINE, when=lambda x: x.partials, max_cases=20)
    assert str(found.inputs[0].layout) == "P(sum)"


def test_refutes_torchs_rule_for_max_on_an_empty_shard():
    found = check_rule(torch.max, shapes=["n"], meshes=LINE, when=lambda x: not x.partials, max_cases=20)
    assert "raised RuntimeError" in found.problem
    assert found.inputs[0].shape == (1,)


def test_an_op_with_no_rule_is_not_passed():
    with pytest.raises(rs.InputError, match=r"nothing could be checked.*does not have a sharding strategy"):
        check_rule(torch.pdist, shapes=["2x2"], meshes=LINE, max_cases=2)
