"""What the model says of a plan, with no torch."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refshard.cases.training import Block, Net, Plan, TrainingCase
from refshard.parallel import holdings, refusals, step_collectives, why_not_predicted
from refshard.strategies import training_cases
from refshard_sim.conformance.training.shrinking import simpler

CASES = st.sampled_from([2, 3, 4, 6, 8]).flatmap(lambda size: training_cases(size, ("cpu", "cuda")))


def held(case, name):
    (found,) = (each for each in holdings(case, case.plan) if each.tensor.name == name)
    return {rank: elements.ravel().tolist() for rank, elements in found.elements.items()}


@settings(max_examples=40, derandomize=True, deadline=None)
@given(CASES)
def test_every_element_is_held_as_often_as_it_is_replicated_in_each_simpler_case_too(case):
    for each in (case, *list(simpler(case))[:4]):
        for plan in each.plans:
            assert plan.world_size == each.plan.world_size
            assert each.rows % (plan.batches * plan.accumulation * plan.microbatches) == 0
            for tensor, elements, copies in holdings(each, plan):
                counts = np.bincount(np.concatenate([one.ravel() for one in elements.values()]))
                assert counts.tolist() == [copies] * np.prod(tensor.shape, dtype=int)


def test_fsdp2_cuts_the_rows_that_tensor_parallelism_has_left_a_rank():
    case = TrainingCase(Net(vocabulary=5, width=1), Plan("fsdp2", shards=2, tensor=2, tensor_style="local"))
    assert held(case, "embedding.weight") == {0: [0, 1], 1: [3], 2: [2], 3: [4]}


def test_fsdp1_aligns_each_parameter_only_if_it_keeps_the_original_ones():
    net = Net((Block(hidden=1),), vocabulary=3, width=1)  # Lengths of 3, 1, 1 and 3.
    aligned, packed = (TrainingCase(net, Plan("fsdp1", shards=2, flattens=each)) for each in (False, True))
    assert held(packed, "blocks.0.down.weight") == held(aligned, "blocks.0.down.weight") == {0: [], 1: [0]}
    assert [sum(step_collectives(case, case.plan, 0).keys(), ())[2] for case in (aligned, packed)] == [32, 16]


def test_a_v_schedule_puts_the_first_and_the_last_stage_on_one_rank():
    case = TrainingCase(Net((Block(), Block())), Plan(stages=2, schedule="ZBVZeroBubble"))
    assert [list(held(case, f"{name}.weight")) for name in ("embedding", "blocks.1.up", "head")] == [[0], [1], [0]]


def test_hsdp_without_sync_gathers_in_each_pass_and_reduces_once():
    plan = Plan("fsdp2", replicas=2, shards=2, units="blocks", accumulation=2, skips="sync")
    assert step_collectives(TrainingCase(plan=plan), plan, 3) == {
        ("all_gather", (2, 3), 64): 2,
        ("all_gather", (2, 3), 32): 4,
        ("reduce_scatter", (2, 3), 128): 1,
        ("reduce_scatter", (2, 3), 64): 1,
        ("all_reduce", (1, 3), 64): 1,
        ("all_reduce", (1, 3), 32): 1,
    }


@pytest.mark.parametrize(("torch", "skips", "size"), [("2.13", "", 16), ("2.13", "sync", 32), ("2.16", "", 32)])
def test_a_sequence_parallel_norm_is_summed_in_the_dtype_that_its_gradient_has(torch, skips, size):
    split = Plan("fsdp2", shards=2, tensor=2, tensor_style="local", splits_sequence=True)
    plan = replace(split, reduces_wide=True, accumulation=2, skips=skips)
    case = TrainingCase(Net((Block(norm="rms"),)), plan, rows=4, length=4, precision="float32")
    assert [issued[2] for issued in step_collectives(case, plan, 0, torch) if issued[0] == "all_reduce"] == [size]


def test_what_is_not_modelled_or_is_refused_is_named():
    case = TrainingCase(Net((Block(scale="scalar"),)), Plan("ddp", replicas=2))
    assert (why_not_predicted(case, case.plan), refusals(case)) == ("DDP", [])
    assert refusals(TrainingCase(case.net, Plan("fsdp2", shards=2))) == ["doesn't support scalar parameters"]
