import os

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

import refshard as rs
from refshard_sim.testing.rules import check_rule
from tests.simulator.watch.releases import not_on_torch_2_7

pytest_plugins = ["pytester"]

LINE = [rs.Mesh(4)]
FEW = {"shapes": ["n"], "meshes": [rs.Mesh(2)], "when": lambda x: x.placements[0].is_shard(), "max_cases": 6}


def sharded_op(name, kernel, backward=None):
    """A custom op that claims to work shard by shard."""
    op = torch.library.custom_op(f"rules_test::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    if backward:
        op.register_autograd(backward)
    rows = [([Replicate()], [Replicate()]), ([Shard(0)], [Shard(0)])]
    register_sharding(getattr(torch.ops.rules_test, name).default)(lambda x: rows)
    return op


good = sharded_op("good", lambda x: x * 2, lambda ctx, grad: grad * 2)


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


@not_on_torch_2_7("its rule does take a P(max) operand for a P(sum)")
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


@pytest.mark.parametrize("function", [good, torch.ops.rules_test.good.default], ids=["custom_op", "overload"])
def test_accepts_a_custom_op_of_this_module(function):
    assert check_rule(function, gradients=True, **FEW) is None


def test_refutes_a_custom_op_that_only_this_process_has():
    sharded_op("running_sum", lambda x: x.cumsum(0))
    assert "but the dense result is" in check_rule(lambda x: torch.ops.rules_test.running_sum(x), **FEW).problem


def test_refutes_a_custom_op_whose_backward_has_a_wrong_rule():
    centre = sharded_op("centre", lambda x: x - x.mean())
    op = sharded_op("centres_its_gradient", lambda x: x * 1, lambda ctx, grad: centre(grad))
    assert check_rule(op, **FEW).problem.startswith("the gradient of input 0 as [S(0)]")
    assert check_rule(op, "S(0) -> S(0)", max_cases=6).problem.startswith("the gradient of input 0 as [S(0)]")
    assert check_rule(op, "S(0) -> S(0)", max_cases=6, gradients=False) is None


def test_trouble_in_setting_up_is_no_counterexample():
    with torch.library._scoped_library("only_here", "DEF") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", lambda x: x * 2, "CPU")
        with pytest.raises(rs.InputError, match="cannot run the function even on whole tensors"):
            check_rule(torch.ops.only_here.double.default, **FEW)
    with pytest.raises(rs.InputError, match="state that only this process has"):
        check_rule(lambda x: x * os.getpid(), **FEW)
    with pytest.raises(rs.InputError, match="two results for the same inputs"):
        check_rule(lambda x: x * torch.rand(()).item(), "S(0) -> S(0)")


@pytest.mark.parametrize("assertion", ["{} is None", "not {}"])
def test_a_failed_assert_shows_the_whole_counterexample(pytester, assertion):
    call = "rs.check_rule(np.mean, 'S(0) -> P(avg)', shapes=['51'])"
    pytester.makepyfile(f"import numpy as np, refshard as rs\ndef test_it(): assert {assertion.format(call)}")
    output = pytester.runpytest_inprocess("--tb=short").stdout.str()
    whole = str(rs.check_rule(np.mean, "S(0) -> P(avg)", shapes=["51"]))
    assert all(line.strip() in output for line in whole.splitlines())
