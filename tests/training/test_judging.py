"""Each usual cause of a difference is named, and rounding is not one."""

import numpy as np
import pytest

from refshard.numerics.noise import MARGIN, assumed_noise
from refshard.training import compare_records
from tests.training.records import RATE, drawn, write_record

START, GRADIENT, OTHER = drawn(0, 8, 6), drawn(1, 8, 6), drawn(2, 8, 6)
GROUPS = {"tp": [(0, 1), (2, 3)], "dp": [(0, 2), (1, 3)]}
SIGNS = (1, -1, 1, -1)


@pytest.fixture
def judged(tmp_path):
    """The comparison of four ranks, given each one's gradient, with one rank."""

    def judge(gradient_of, start_of=lambda rank: START, scale=1.0, update=None, reference_update=None):
        one = write_record(tmp_path / "one", [{"weight": (START, GRADIENT * scale)}], update=reference_update)
        ranks = [{"weight": (start_of(rank), gradient_of(rank) * scale)} for rank in range(4)]
        return compare_records(one, write_record(tmp_path / "four", ranks, groups=GROUPS, update=update))

    return judge


@pytest.mark.parametrize("scale", [2.0**-80, 1.0, 2.0**70])
@pytest.mark.parametrize(
    ("gradient_of", "cause", "words"),
    [
        (lambda rank: GRADIENT * 4, "factor", "4 times the reference"),
        (lambda rank: GRADIENT / 2, "factor", "2 is the size of tp and of dp"),
        (lambda rank: GRADIENT * 1.001, "scaled", "1.001 times"),
        (lambda rank: GRADIENT / 2 + OTHER * SIGNS[rank], "summed", "ranks 0,1 and 2,3 it equals the reference"),
        (lambda rank: GRADIENT + OTHER * (1 if rank < 2 else -1), "averaged", "an all-reduce over dp is missing"),
        (lambda rank: GRADIENT[::-1], "permutation", "another order"),
        (lambda rank: GRADIENT + OTHER * (rank == 3), "replicas-differ", "It is right on ranks 0-2"),
        (lambda rank: GRADIENT * 0, "missing", "zero on ranks 0-3"),
        (lambda rank: GRADIENT + OTHER / 100, "unknown", "rounding explains"),
    ],
)
def test_causes_at_any_scale(judged, gradient_of, cause, words, scale):
    [finding] = judged(gradient_of, scale=scale).findings
    assert (finding.kind, finding.name, finding.step, finding.cause) == ("gradient", "weight", 1, cause)
    assert words in finding.message


def test_one_ranks_shard_everywhere(judged):
    [finding] = judged(lambda rank: GRADIENT[:2], lambda rank: START[2 * rank :][:2]).findings
    assert (finding.cause, finding.ranks) == ("one-rank", (1, 2, 3))


def test_rounding_is_no_finding_and_the_pass_says_how_sharp_it_was(judged):
    comparison = judged(lambda rank: GRADIENT * (1 + 1e-6 * OTHER))
    assert comparison.exit_status == 0 and 1e-6 < comparison.resolution.worst < 1e-3


def test_adams_step_on_an_element_that_is_all_rounding_is_no_finding(tmp_path):
    def record(name, tiny, flipped=False):
        gradient = GRADIENT.copy()
        gradient[0, 0] = tiny
        signs = np.where(np.arange(48).reshape(8, 6) == 7, -1, 1) if flipped else 1
        return write_record(tmp_path / name, [{"w": (START, gradient)}], update=lambda _, g: RATE * np.sign(g) * signs)

    assert compare_records(record("one", 1e-9), record("two", -1e-9)).exit_status == 0
    assert compare_records(tmp_path / "one", record("three", 1e-9, flipped=True)).findings[0].kind == "parameter"


def test_a_gradient_that_is_all_rounding_in_one_step_hides_no_later_fault_in_the_state(tmp_path):
    def record(name, rounding, factor=1):
        tensors = {"weight": (START, GRADIENT), "bias": (START[0], [OTHER[0] * np.float32(rounding), GRADIENT[0]])}
        return write_record(tmp_path / name, [tensors], state=lambda g: g * np.float32(factor if g.ndim == 1 else 1))

    assert compare_records(record("one", 1e-8), record("two", -1e-8)).exit_status == 0
    [finding] = compare_records(tmp_path / "one", record("three", -1e-8, factor=1.01)).findings
    assert (finding.kind, finding.name, finding.step) == ("optimizer-state", "bias", 2)


def test_an_update_that_differs_under_equal_gradients(judged):
    [finding] = judged(lambda rank: GRADIENT, update=lambda rank, gradient: RATE * gradient * (rank != 2)).findings
    assert (finding.kind, finding.cause, finding.ranks) == ("parameter", "not-updated", (2,))


def test_gradients_that_the_optimizer_reduces_itself(judged):
    comparison = judged(lambda rank: GRADIENT + OTHER * SIGNS[rank], update=lambda rank, gradient: RATE * GRADIENT)
    assert comparison.exit_status == 0 and "unreduced" in comparison.notes[0]


def test_unreduced_gradients_are_not_excused_by_weights_that_stand_still(judged):
    still = {"update": lambda *_: 0, "reference_update": lambda *_: 0}
    assert judged(lambda rank: GRADIENT + OTHER * SIGNS[rank], **still).findings[0].cause == "averaged"


def test_replicas_that_start_out_different(judged):
    [finding] = judged(lambda rank: GRADIENT, lambda rank: START + OTHER * (rank == 1)).findings
    assert (finding.kind, finding.step, finding.cause, finding.ranks) == ("parameter", 0, "replicas-differ", (0, 1))


def test_records_from_different_weights_have_no_verdict(judged):
    comparison = judged(lambda rank: GRADIENT, lambda rank: OTHER)
    assert comparison.exit_status == 2 and "start from different values" in comparison.inconclusive


@pytest.mark.parametrize(("error", "status"), [(0.8, 0), (1.5, 2), (2.5, 1)])
def test_a_difference_at_the_edge_of_the_noise_with_no_pattern_has_no_verdict(judged, error, status):
    allowance = MARGIN * assumed_noise(2.0**-24) * np.linalg.norm(GRADIENT) / np.linalg.norm(OTHER)
    comparison = judged(lambda rank: GRADIENT + OTHER * np.float32(error * allowance))
    assert comparison.exit_status == status and (status != 2 or "too close to call" in comparison.inconclusive)


@pytest.mark.parametrize(("error", "agreeing"), [(0.8, "all of steps 1 to 2"), (1.5, "all of step 1")])
def test_a_step_that_was_too_close_to_call_is_not_said_to_agree(tmp_path, error, agreeing):
    allowance = MARGIN * assumed_noise(2.0**-24) * np.linalg.norm(GRADIENT) / np.linalg.norm(OTHER)
    gradients = [GRADIENT, GRADIENT + OTHER * np.float32(error * allowance), GRADIENT + OTHER]
    one = write_record(tmp_path / "one", [{"weight": (START, GRADIENT)}], steps=3, update=lambda *_: RATE * GRADIENT)
    two = write_record(tmp_path / "two", [{"weight": (START, gradients)}], steps=3, update=lambda *_: RATE * GRADIENT)
    comparison = compare_records(one, two)
    assert comparison.findings[0].step == 3 and comparison.agrees[:2] == ["the starting parameters", agreeing]
    assert ("may act earlier: at step 2 the gradient of weight" in "".join(comparison.notes)) == (error > 1)


def test_a_difference_at_the_edge_of_the_noise_with_a_pattern_is_a_finding(judged):
    factor = np.float32(1 + 1.5 * MARGIN * assumed_noise(2.0**-24))
    assert judged(lambda rank: GRADIENT * factor).findings[0].cause == "scaled"


def judged_with_noise(folder, reference, jittered, candidate):
    one, noisy, two = (
        write_record(folder / name, [{"weight": (START[: len(gradient), : gradient.shape[1]], gradient)}])
        for name, gradient in (("one", reference), ("noisy", jittered), ("two", candidate))
    )
    return compare_records(one, two, noise=[noisy])


@pytest.mark.parametrize(("factor", "status"), [(1.00015, 2), (1.0003, 1)])
def test_a_small_gradient_that_is_scaled_by_about_its_noise_has_no_verdict(tmp_path, factor, status):
    small = GRADIENT[:2, :4]
    comparison = judged_with_noise(tmp_path, small, small * np.float32(1.00002), small * np.float32(factor))
    assert comparison.exit_status == status


@pytest.mark.parametrize("jittered", [GRADIENT * np.nan, GRADIENT + OTHER / 100], ids=["overflows", "moves far"])
def test_where_rounding_blows_the_reference_up_only_a_pattern_is_a_finding(tmp_path, jittered):
    comparison = judged_with_noise(tmp_path / "noise", GRADIENT, jittered, GRADIENT + OTHER / 2)
    assert comparison.exit_status == 2 and "the reference is unstable" in comparison.inconclusive
    assert judged_with_noise(tmp_path / "factor", GRADIENT, jittered, GRADIENT * 3).findings[0].cause == "scaled"


def test_replicas_whose_gradients_differ_by_rounding_may_drift_with_a_warning(judged):
    comparison = judged(lambda rank: GRADIENT * np.float32(1 + 1e-6 * rank))
    assert (comparison.exit_status, [warning.kind for warning in comparison.warnings]) == (0, ["replicas-drift"])
