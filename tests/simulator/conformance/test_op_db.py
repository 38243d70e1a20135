"""The `op-db` area: it finds planted faults, shrinks them, and excuses only the ledger's symptoms."""

import copy
import functools
import itertools
import random

import numpy as np
import pytest

from refshard import Layout, Mesh
from refshard.cases.aten import TensorArgument, operand
from refshard.defects import get_defect
from refshard.defects.aten.entry import call
from refshard.defects.aten.verdicts import published_verdicts
from refshard.errors import InputError
from refshard.layout.meaning import value_of
from refshard_sim.conformance import conform
from refshard_sim.conformance.op_db.checking import ask, check_on_ranks, check_screened
from refshard_sim.conformance.op_db.trial import CallStatus
from refshard_sim.conformance.op_db.whole_sweep import WholeSweep, divergence_of
from refshard_sim.conformance.runner import installed_release
from refshard_sim.ranks import shared_pool
from tests.simulator.conformance.faults import FaultyWorlds, around, check_with

SWEPT = published_verdicts(installed_release().name)
pytestmark = pytest.mark.skipif(not SWEPT, reason="this release of torch has not been swept")
WORLDS = FaultyWorlds()
SELECT = "torch.distributed.tensor._sharding_prop:_select_min_cost_strategy"


@pytest.fixture(scope="module", autouse=True)
def fresh_ranks_for_later_tests():
    """Importing torch's op database freezes its backend flags."""
    yield
    shared_pool(1).restart()


def take_for_whole(ops, select, strategy, schema=None):
    """The rules of `ops` take a Partial or unevenly cut operand as it is, and call the result replicated."""
    from torch.distributed.tensor import Replicate
    from torch.utils._pytree import tree_map_only

    chosen = select(strategy, schema)
    given = schema.args_spec if schema and str(schema.op) in ops else ()
    pairs = [(spec, each) for spec in given for each in spec.placements if spec.mesh.size() > 1]
    if any(each.is_partial() or (each.is_shard() and spec.shape[each.dim] % spec.mesh.size()) for spec, each in pairs):
        chosen, mesh, spec = copy.copy(chosen), given[0].mesh, type(given[0])
        vars(chosen).pop("output_spec", None)
        chosen.input_specs = given
        chosen.output_specs = tree_map_only(spec, lambda _: spec(mesh, (Replicate(),) * mesh.ndim), chosen.output_specs)
    return chosen


def wrong_rule(*ops):
    return around(SELECT, functools.partial(take_for_whole, ops))


def forward_and_backward_ops(name):
    """On a rank: the aten ops that the op's first samples call, and those that only their backward calls."""
    import torch
    from torch.utils._pytree import tree_leaves

    from refshard_sim.bridge import op_db

    info, forward, backward = op_db._database()[name], set(), set()
    for sample in itertools.islice(info.sample_inputs("cpu", torch.float32, requires_grad=True), 5):
        result, calls = op_db._traced(info.op, sample.input, *sample.args, **sample.kwargs)
        forward |= {each.op for each in calls}
        first = result[0] if isinstance(result, tuple | list) else result
        if isinstance(first, torch.Tensor) and first.requires_grad:
            # Accumulating into `.grad` would add ops that are not this one's.
            leaves = [
                each for each in tree_leaves([sample.input, sample.args]) if getattr(each, "requires_grad", False)
            ]
            gradients = functools.partial(torch.autograd.grad, allow_unused=True)
            backward |= {each.op for each in op_db._traced(gradients, first, leaves, torch.ones_like(first))[1]}
    return sorted(forward), sorted(backward - forward)


def ops_picked_at_random(count):
    """Of those that torch supports and gets right, since a fault is told by its being the only divergence."""
    sound = [name for name, each in SWEPT.items() if each.verdict == "agrees" and not each.no_rule]
    return random.Random(0).sample(sound, count) if sound else []


@pytest.mark.parametrize(("turn", "name"), list(enumerate(ops_picked_at_random(10))))
def test_a_fault_in_the_rule_of_an_op_or_of_its_backward_is_found(turn, name, monkeypatch):
    monkeypatch.setattr("refshard_sim.conformance.shrinking.SHRINK_CHECKS", 0)
    forward, backward = shared_pool(1).run(forward_and_backward_ops, name, timeout=600).unwrap()[0]
    faulty = backward if turn % 2 and backward else forward
    worlds = FaultyWorlds(wrong_rule(*faulty))
    report = conform(["op-db"], ops=[name], cases=20, world_sizes=[2], worlds=worlds)
    assert report.exit_status == 1
    assert all(each.case.partition("(")[0] in faulty for each in report.areas["op-db"].divergences)


def test_a_known_defect_is_counted_and_passes():
    area = conform(["op-db"], ops=["F.mse_loss"], cases=8, world_sizes=[2], worlds=WORLDS).areas["op-db"]
    assert (area.cases, area.diverged) == (8, 0) and area.agree and area.classes["uneven"]
    assert area.defects["mean-loss-of-uneven-shards"]["failed"]


SCRIPT = """
import torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

mesh = init_device_mesh("cpu", (2,))
x = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]).requires_grad_()
loss = torch.nn.functional.mse_loss(x, torch.zeros_like(x))
loss.backward()
"""


def test_run_names_the_entry_in_a_script(cli, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    findings = cli("run", "--nproc", "2", "--json", tmp_path / "train.py").json["findings"]
    named = [entry["id"] for finding in findings for entry in finding["known"]]
    assert named == ["mean-loss-gradient-per-shard"]


def test_another_fault_inside_a_predicate_diverges():
    pinned = get_defect("mean-loss-of-uneven-shards").pinned
    assert check_with(None, "op-db", pinned).verdict == "known"
    assert check_with(wrong_rule(pinned.op), "op-db", pinned).verdict == "diverged"


def test_a_divergence_is_shrunk():
    worlds = FaultyWorlds(wrong_rule("aten.maximum.default"))
    large = call("maximum", self=operand((6, 4), "P(sum)", mesh=3), other=operand((6, 4), "P(sum)", [0] * 24, mesh=3))
    divergence = divergence_of(check_on_ranks(worlds, large), worlds, installed_release())
    assert divergence.case == "aten.maximum.default(self=float32[1x1] P(sum), other=float32[1x1] R) on mesh 2"


def test_one_process_gives_the_verdicts_of_real_ranks():
    plan = "conformance.op_db.planning:first_cases"
    cases = [case for name in ("view", "sum", "squeeze") for case in ask(WORLDS, plan, name, 0, [2, 3], 6)]
    screened = ask(WORLDS, "screen", cases)
    assert [each.status for each in screened] == [check_on_ranks(WORLDS, case).status for case in cases]
    assert {CallStatus.AGREES, CallStatus.FAILS} <= {each.status for each in screened}


def test_an_op_with_no_rule_is_unsupported_and_an_error_on_some_ranks_is_a_failure():
    ruleless = call("searchsorted.Tensor", sorted_sequence=operand((2,)), self=operand((2,), "S(0)"))
    trials = check_screened(WORLDS, [ruleless, get_defect("item-of-empty-shard").pinned])
    assert [(each.status, each.kind) for each in trials] == [(CallStatus.UNSUPPORTED, ""), (CallStatus.FAILS, "error")]


def test_a_sweep_resumes_and_rechecks_only_what_diverged(tmp_path, monkeypatch):
    monkeypatch.setattr("refshard_sim.conformance.shrinking.SHRINK_CHECKS", 0)
    sweep, faulty = WholeSweep(tmp_path, installed_release()), FaultyWorlds(wrong_rule("aten.signbit.default"))
    assert sweep.check("signbit", faulty).verdict == "diverged"
    assert list(sweep.folder.glob("repro_signbit_*.py"))
    assert sweep.check("signbit", WORLDS).verdict == "agrees"
    assert sweep.check("signbit", faulty).verdict == "agrees"
    assert sweep.check("zeros", WORLDS).reason.startswith("on CPUs its samples pass no")


@pytest.mark.parametrize(
    ("areas", "ops", "message"), [(["op-db"], ["mse_los"], "no op"), (["cost"], ["sum"], "--area")]
)
def test_bad_choices_of_op_are_refused(areas, ops, message):
    with pytest.raises(InputError, match=message):
        conform(areas, ops=ops, world_sizes=[2], worlds=WORLDS)


def test_the_terms_of_an_unsigned_maximum_do_not_wrap():
    assert operand((1,), "P(max)", [3], "uint8").terms().tolist() == [[3], [0]]


@pytest.mark.parametrize("placements", ["P(sum),S(0)", "P(avg),P(sum)", "P(max),R", "S(0),P(min)"])
def test_an_operands_terms_reduce_to_its_values(placements):
    values = (0.25, -3.0, np.inf, 0.0, 7.5)
    tensor = TensorArgument(Layout((5,), Mesh((2, 3)), placements), values=values)
    assert value_of(tensor.shards(), tensor.layout).tolist() == list(values)
    assert not np.array_equal(*tensor.terms().reshape(-1, 5)[:2])
