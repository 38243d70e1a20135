import numpy as np
import pytest

import refshard as rs
from refshard.ops import OpSchema, is_tensor_evenly_shardable, propagate_op_sharding
from refshard.ops.rules import pointwise
from refshard.ops.rules.common import SUM
from refshard.rulecheck import check_rule
from tests.arrays.test_computing import OPS


@pytest.mark.parametrize(
    ("function", "rule", "shape", "mesh"),
    [
        (np.mean, "S(0) -> P(avg)", (3,), (2,)),
        (lambda x: x + 1, "P(sum) -> P(sum)", (1,), (2,)),
        (lambda x: x.astype(np.int64), "P(sum) -> P(sum)", None, (2,)),
        (np.argmax, "S(0) -> P(max)", None, (2,)),
        (np.argmax, "S(0) -> R", None, (2,)),
        (np.max, "S(0) -> P(max)", (1,), (2,)),
        (np.cumsum, "S(0) -> S(0)", (2,), (2,)),
        (np.transpose, "S(0) -> S(0)", (2, 1), (2,)),
        (np.multiply, "P, P -> P", (1,), (2,)),
        (np.abs, "P(max) -> P(max)", None, (2,)),
        (np.ravel, "[S(0),S(1)] -> [S(0),S(0)]", None, (2, 2)),
    ],
)
def test_refutes_with_no_hint(function, rule, shape, mesh):
    found = check_rule(function, rule)
    assert found.inputs[0].mesh.shape == mesh
    assert found.inputs[0].shape == shape or (shape is None and found.inputs[0].size <= 9)
    assert str(found).startswith("On mesh 2")


def test_finds_what_only_nesting_breaks():
    def has_equal_flat_split(layout):
        return layout.shape[0] % layout.mesh.shape[0] == 0

    found = check_rule(np.mean, "S(0) -> P(avg)", when=has_equal_flat_split)
    assert found.inputs[0].mesh.ndim == 2


@pytest.mark.parametrize(
    ("function", "rule", "hints"),
    [
        (np.matmul, "S(1),S(0) -> P(sum)", {}),
        (np.matmul, "[S(0),R] [R,S(1)] -> [S(0),S(1)]", {}),
        (np.matmul, "S(0),S(0) -> S(0)", {"shapes": ["bmk", "bkn"]}),
        (np.add, "S(0),S(0) -> S(0)", {}),
        (np.modf, "S(-1) -> S(-1),S(-1)", {}),
        (np.sum, "S(0) -> P(sum)", {"dtypes": "float32"}),
        (np.mean, "S(0) -> P(avg)", {"when": lambda x: is_tensor_evenly_shardable(x.shape, x)}),
        (lambda table, ids: table[ids], "S(1),R -> S(1)", {"shapes": ["vd", "n"], "dtypes": ["float64", "int64"]}),
    ],
)
def test_accepts(function, rule, hints):
    assert check_rule(function, rule, max_cases=150, **hints) is None


def test_a_rule_can_be_lists_of_placements():
    assert check_rule(np.sum, [rs.Shard(0)], [rs.Replicate()]) is not None
    assert check_rule(np.sum, [[rs.Shard(0), rs.Shard(1)]], ["P,P"], max_cases=50) is None


@pytest.mark.parametrize("name", OPS)
def test_accepts_the_shipped_ops(name):
    function, *patterns = OPS[name]
    shapes = [[int(each) if each.isdigit() else each for each in pattern] for pattern in patterns]
    assert check_rule(function, shapes=shapes, max_cases=24, gradients=False) is None


def shipped_rows():
    for table in (pointwise._PARTIAL_ROWS, pointwise._TRUSTING_ROWS):
        yield from ((name, row) for name, rows in table.items() for row in rows)


KERNELS = {"relu": lambda x: np.maximum(x, 0), "sigmoid": lambda x: 1 / (1 + np.exp(-x))}


def test_accepts_every_shipped_rule_for_partials():
    from math import erf

    kernels = pointwise.UFUNCS | KERNELS | {"erf": np.vectorize(erf, otypes=[float])}
    for name, (output, *inputs) in dict.fromkeys(shipped_rows()):
        kernel = kernels[name]
        with_scalar = name in ("mul", "div") and len(inputs) == 1
        function = (lambda x, kernel=kernel: kernel(x, 3)) if with_scalar else kernel
        assert check_rule(function, inputs, [output], shapes=["3"] * len(inputs)) is None, (name, inputs)


@pytest.mark.parametrize(("equation", "shapes"), [("mk,kn->mn", ["mk", "kn"]), ("bij,kb->kib", ["bij", "kb"])])
def test_accepts_every_candidate_of_an_einsum(equation, shapes):
    layouts = [rs.Layout([4] * len(shape), rs.Mesh(2), "S(0)") for shape in shapes]
    for each in propagate_op_sharding(OpSchema("einsum", [equation, *layouts])).candidates:
        assert check_rule(lambda x, y: np.einsum(equation, x, y), str(each), shapes=shapes, max_cases=40) is None


def test_a_wrong_shipped_rule_would_be_found(monkeypatch):
    monkeypatch.setitem(pointwise._TRUSTING_ROWS, "exp", [(SUM, SUM)])
    assert str(check_rule(np.exp).inputs[0].layout) == "P(sum)"


def test_grad_placements_are_checked():
    hints = {"shapes": ["mk", "kn"], "max_cases": 20}
    assert check_rule(np.matmul, "S(0),R -> S(0)", grad_placements="S(0),P(sum)", **hints) is None
    found = check_rule(np.matmul, "S(0),R -> S(0)", grad_placements="S(0),R", **hints)
    assert found.problem.startswith("the gradient of input 1 as [R] is") and "gradient of output 0" in str(found)


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (np.add, "P(avg),R -> P(avg)"),
        (np.multiply, "P(sum),R -> P(sum)"),
        (lambda x, y: (x * y.sum(), np.exp(y)), "S(0),R -> S(0),R"),
        (np.multiply, "[S(0),R] [S(0),R] -> [S(0),R]"),
    ],
)
def test_a_right_rule_has_a_right_gradient(function, rule):
    assert check_rule(function, rule, shapes=["n", "n"], max_cases=12, gradients=True) is None


def test_a_wrong_rule_for_an_op_that_only_the_backward_runs_would_be_found(monkeypatch):
    monkeypatch.setitem(pointwise._TRUSTING_ROWS, "pointwise", [(SUM, SUM)])
    hints = {"shapes": ["n"], "meshes": [rs.Mesh(2)], "max_cases": 20}
    assert check_rule(np.sin, gradients=False, **hints) is None
    assert "the gradient of input 0" in check_rule(np.sin, **hints).problem


@pytest.mark.parametrize(
    ("function", "rule", "options", "message"),
    [
        (np.sort, "R -> R", {"gradients": True}, "no gradient could be checked.*no sharding rule"),
        (np.exp, "P(max) -> P(max)", {"gradients": True}, "no gradient placement"),
        (np.exp, "R -> R", {"grad_placements": "R,R"}, "does not fit rule"),
        (np.exp, None, {"grad_placements": "R"}, "part of a rule"),
    ],
)
def test_never_passes_gradients_that_were_asked_for_and_not_checked(function, rule, options, message):
    with pytest.raises(rs.InputError, match=message):
        check_rule(function, rule, max_cases=4, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.sum, "S(0)"), "is not a rule"),
        ((np.add, "[S(0),R] [R] -> [R]"), r"rule \[S\(0\),R\] \[R\] -> \[R\] is malformed"),
        ((np.sum, "S(0) -> S(0)"), "nothing could be checked.*cannot be placed so"),
        ((np.matmul, "S(0) -> S(0)"), "nothing could be checked.*raises TypeError"),
        ((np.sort,), "nothing could be checked.*no sharding rule"),
        ((np.exp, "S(40) -> S(0)"), "needs 41 dims"),
        (("sum", "R -> R"), "not a function"),
    ],
)
def test_never_passes_what_it_could_not_check(arguments, message):
    with pytest.raises(rs.InputError, match=message):
        check_rule(*arguments, max_cases=20)
