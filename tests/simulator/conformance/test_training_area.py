"""The area `training` on real ranks, and how `run`, `compare` and `layout` name what it has found."""

import io
from pathlib import Path

import pytest

from refshard.cases.training import Block, Net, Plan, TrainingCase
from refshard.defects import get_defect
from refshard.defects.training.entry import RELEASES
from refshard.training.comparison import Measurement, TrainingFinding
from refshard_sim.conformance import sweep
from refshard_sim.conformance.areas import get_area
from refshard_sim.conformance.areas.training import first_step_off
from refshard_sim.conformance.runner import installed_release
from refshard_sim.ranks.outcome import Outcome, RankFailure
from refshard_sim.watch.compare import compare_script
from refshard_sim.watch.run import run_script
from tests.reproducers import script_of
from tests.simulator.conformance.faults import FaultyWorlds, check_with
from tests.simulator.conformance.training_mutants import FAULTS

pytestmark = pytest.mark.skipif(installed_release().name not in RELEASES, reason="the area needs a newer torch")

PREFETCH = Path(__file__).parents[2] / "data/prefetch_in_selective_checkpoint.py"
UNEVEN = Net((Block(hidden=3, norm="layer", has_bias=True, scale="buffer"),), vocabulary=5, width=3)
SAVED = TrainingCase(
    UNEVEN, Plan("fsdp2", shards=2, units="layers"), rows=2, save="sharded", next_plan=Plan("fsdp1", shards=2)
)
NOTICED = (
    "pipeline-rescales-accumulated-gradients", "pipeline-evaluation-rescales-gradients", "sequence-parallel-unfreezes",
    "pipeline-evaluation-drops-gradients", "zero-bubble-after-frozen-stage", "zero-bubble-with-resharding",
    "fsdp1-stale-after-evaluation", "fsdp2-stale-after-evaluation", "flat-parameter-shares-its-step",
    "rrelu-under-recomputation", "static-graph-after-shape-inference", "fsdp1-unsharded-offload-drops-the-load",
)  # fmt: skip


def test_a_right_case_is_checked_on_every_side():
    check = check_with(None, "training", SAVED)
    assert (check.verdict, check.refused, check.unchecked) == ("agree", False, set())


@pytest.mark.parametrize(
    ("fault", "side", "words"),
    [
        ("FSDP2 loses the last row of an uneven gradient", "torch", "step 1: the gradient of"),
        ("FSDP2 sends one collective too many", "behaviour", "the collectives of a step"),
        ("a load resets buffers", "torch", "after the load"),
    ],
)
def test_a_fault_shows_on_the_side_that_has_it(fault, side, words):
    first = check_with(FAULTS[fault], "training", SAVED).unexcused[0]
    assert first.side == side and words in first.message


def test_a_known_defect_that_rounding_blurs_in_the_first_step_is_known():
    net = Net((Block(4, "attention", has_bias=True), Block(4, norm="layer", calls=2)), vocabulary=12, width=5)
    plan = Plan(stages=2, schedule="LoopedBFS", microbatches=2, accumulation=2)
    check = check_with(None, "training", TrainingCase(net, plan, rows=8, length=3, precision="autocast"))
    assert check.verdict == "known" and check.mismatches[0].message.startswith("step 2: the gradient")


@pytest.mark.parametrize(("own", "other", "step"), [(0.2, 0.5, 1), (0.01, 0.5, 2), (0.2, 0.2, 2)])
def test_a_finding_dates_from_a_doubtful_step_only_if_its_own_tensor_was_off_there(own, other, step):
    errors = {("own", 1): own, ("other", 1): other, ("own", 2): 0.3}
    gaps = [Measurement("gradient", name, at, error, 0.4 if at == 1 else 0.1) for (name, at), error in errors.items()]
    assert first_step_off(TrainingFinding("gradient", "own", 2, (0,), "it differs"), gaps) == step


def test_a_refusal_on_every_rank_is_counted():
    check = check_with(None, "training", TrainingCase(Net((Block(scale="scalar"),)), Plan("fsdp2", shards=2), rows=2))
    assert (check.verdict, check.refused) == ("agree", True)


def test_a_divergence_is_shrunk_and_its_reproducer_has_only_what_it_needs(monkeypatch):
    from hypothesis import strategies as st

    area, plan = get_area("training"), Plan("ddp", replicas=2, has_bucket_views=True, recompute="plain")
    monkeypatch.setattr(area, "cases", lambda *_: st.just(TrainingCase(plan=plan, rows=4, optimizer="AdamW")))
    monkeypatch.setattr(area, "classes", ("ddp", "fsdp2", "uneven", "empty"))
    worlds = FaultyWorlds(FAULTS["DDP sums its bucket views"])
    monkeypatch.setattr(sweep, "_PATIENCE", 0)
    (divergence,) = sweep.Sweep(area, 1, worlds, installed_release(), lambda: None).run([2], 0).divergences
    assert divergence.case == "TrainingCase(plan=Plan(data='ddp', replicas=2, has_bucket_views=True), rows=2)"
    assert "gradient_as_bucket_view" in divergence.script
    assert not any(word in divergence.script for word in ("refshard", "fully_shard", "PipelineStage", "dcp"))


@pytest.mark.long
def test_run_and_compare_name_the_entry_behind_an_error():
    (finding,) = run_script(PREFETCH, nproc=2, output=io.StringIO()).findings
    assert [each.id for each in finding.known] == ["fsdp2-inside-selective-recomputation"]
    (finding,) = compare_script(PREFETCH, nproc=2).findings
    assert finding.known == ("fsdp2-inside-selective-recomputation",)


@pytest.mark.parametrize("defect", [NOTICED[0], *(pytest.param(each, marks=pytest.mark.long) for each in NOTICED[1:])])
def test_run_names_the_silent_defect_that_a_script_meets(defect):
    entry = get_defect(defect)
    with script_of(entry) as path:
        report = run_script(path, nproc=entry.pinned.plan.world_size, output=io.StringIO(), keep_going=True)
    assert report.to_json()["met"] == [defect]


def test_compare_names_the_silent_defect_beside_its_finding():
    finding = compare_script(PREFETCH.with_name("stale_after_evaluation.py"), nproc=2).findings[0]
    assert (finding.step, finding.known) == (2, ("fsdp2-stale-after-evaluation",))


@pytest.mark.parametrize(
    ("waits_in", "error", "verdict"),
    [
        ("_get_post_forward_mesh_info", "Resharding to smaller mesh is not supported for DTensor parameters", "known"),
        ("_get_post_forward_mesh_info", "something unforeseen", "diverged"),
        ("all_reduce", "Resharding to smaller mesh is not supported for DTensor parameters", "diverged"),
    ],
)
def test_a_known_hang_that_some_ranks_get_past_is_still_known(monkeypatch, waits_in, error, verdict):
    """Which ranks get past it is a matter of timing, so the outcome is made up."""
    failures = [
        RankFailure(rank, "error", "NotImplementedError", error, "")
        if rank % 2
        else RankFailure(rank, "hang", "", "still running", f"in {waits_in}")
        for rank in range(8)
    ]
    monkeypatch.setattr(FaultyWorlds, "run", lambda *_: Outcome([None] * 8, failures, [""] * 8))
    plan = Plan("fsdp2", shards=4, tensor=2, tensor_style="local", units="blocks", reshard=2)
    case = TrainingCase(Net((Block(hidden=8),), vocabulary=8, width=8), plan)
    assert check_with(None, "training", case).verdict == verdict
