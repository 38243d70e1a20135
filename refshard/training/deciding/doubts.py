"""Whether a difference could be of our own making: from a guess about the start, the samples or a layout."""

import json
from collections.abc import Sequence

from refshard.numerics.noise import MARGIN
from refshard.numerics.rounding import unit_roundoff
from refshard.training.alignment import Alignment
from refshard.training.comparison import Obstacle
from refshard.training.deciding.fed_doubts import (
    drawn_buffers,
    mixed_samples,
    other_draws,
    schedule_by_samples,
    stale_count,
    unfed_data,
)
from refshard.training.matching.hints import pattern_for
from refshard.training.matching.names import is_inside, lineage, parent
from refshard.training.matching.wholes import Basis, Parts, Whole
from refshard.training.measuring.activations import PointKey
from refshard.training.measuring.allowances import largest_in_module, root_count
from refshard.training.measuring.gaps import Gap
from refshard.training.measuring.measurements import Measurements
from refshard.training.measuring.trace import StepActivations
from refshard.training.runs import Runs
from refshard.training.wording import format_names, format_share

SHARP, BLUNT = 1e-3, 0.5
"""Relative allowances. Under SHARP, other samples could not pass for noise; over BLUNT, almost anything could."""
MOST_ROUNDINGS = 2**17
"""How many of the dtype's roundings a typical gradient's allowance may be: about 1% in float32."""
_OF_RIGHT_VALUES = ("factor", "scaled", "summed", "averaged")


def sharper(runs: Runs) -> str:
    """Advice on how to get a smaller allowance."""
    if runs.is_narrow:
        return "In float32, as under --precision wide, rounding is far smaller."
    if not runs.jittered:
        return "Record the reference again with --jitter and pass that as --noise, which measures the rounding."
    if runs.roundoff > unit_roundoff("float64"):
        return "Run the script in float64, where rounding is far smaller."
    return "Lower its learning rate or its depth: it magnifies even float64's rounding."


def start_obstacle(alignment: Alignment) -> Obstacle | None:
    start, runs = alignment.start, alignment.runs
    if alignment.is_start_shared:
        return None
    names = format_names([whole.name for whole in start.unexplained or start.drawn])
    if not runs.is_followed and not any(part.origins for part in runs.candidate.start):
        why = "Record both from the same checkpoint, or let `refshard compare` run the script."
    elif start.unexplained:
        why = (
            "It is not known to be drawn at random in both. Make the whole of it in one way on every rank, then cut it."
        )
    else:
        why = "The reference cannot be given the ranks' here. Draw the whole tensors from one seed, and then cut them."
    return Obstacle("start", f"the runs start from different values of {names}. {why}")


def doubt_about(measurements: Measurements, step: int, gaps: Sequence[Gap]) -> Obstacle | None:
    """Why a step's difference may be no fault, if it may. `gaps` is empty when it is the outputs that differ."""
    if gaps and all(gap.kind in ("parameter", "optimizer-state") for gap in gaps):
        is_schedule = schedule_by_samples(measurements, gaps)
        return own_randomness(measurements) or is_schedule or _guessed_order(measurements, gaps)
    # Replicas that part are wrong, whatever they have drawn.
    has_parted = any(gap.drift and gap.mismatch and not gap.mismatch.is_harmless for gap in gaps)
    return (
        other_samples(measurements, step)
        or own_randomness(measurements)
        or _redrawn(measurements, step)
        or (None if has_parted else other_draws(measurements, step) or drawn_buffers(measurements, step, gaps))
        or unfed_data(measurements, step, gaps)
        or mixed_samples(measurements, step, gaps)
        or stale_count(measurements, gaps)
        or _update_against_gradient(measurements.runs, step, gaps)
        or _guessed_order(measurements, gaps)
        or _guessed_blocks(measurements, step)
        or _guessed_numbers(measurements, step, gaps)
        or _without_a_place(measurements, step, gaps)
        or _unseen_samples(measurements, step, gaps)
        or _unstable(measurements, step, gaps)
    )


def other_samples(measurements: Measurements, step: int) -> Obstacle | None:
    data, runs = measurements.data(step), measurements.runs
    if not data.is_seen or data.has_same_samples or _enters_alike(measurements, step):
        return None
    message = f"the two runs see different samples at step {step}: {data.describe_samples()}."
    taken = runs.candidate.taken_through(step - 1)
    if taken:
        message += f" They agree up to there, which --steps {taken} shows."
    # If the script can be run again, the planner adds the way on, once it has tried feeding the reference.
    return Obstacle(
        "samples", message if runs.is_followed else f"{message} Record both with the same samples in each step."
    )


def _enters_alike(measurements: Measurements, step: int) -> bool:
    """Whether the first module's output agrees. Its tokens may be masked or shifted, and still mean the same."""
    trace, module = measurements.trace(step), measurements.data(step).reference[0].module
    key = PointKey(module, "output", "")
    found = trace.compare(key) if module and key in trace.reference else None
    return found is not None and found.holds and found.allowance < SHARP


def own_randomness(measurements: Measurements) -> Obstacle | None:
    gap = measurements.unrepeatable
    if gap is None:
        return None
    return Obstacle(
        "randomness",
        f"the script does not repeat itself: between two runs on one rank, the gradient of {gap.whole.name} at step "
        f"{gap.step} moves by about {format_share(gap.jitter / (gap.size or gap.jitter))}, which would hide a fault. "
        "Seed what it draws, such as `np.random.default_rng()`, with a fixed number.",
    )


def _redrawn(measurements: Measurements, step: int) -> Obstacle | None:
    """A doubt if the script builds its model again in mid-run, since that one is not given the ranks' weights."""
    is_redrawn = any(part.is_redrawn for part in measurements.runs.reference.step(step))
    if not is_redrawn or measurements.trace(step).forward is None:
        return None
    message = (
        f"before step {step} the script builds its model again, and the two runs draw other weights for it. Seed all "
        f"ranks alike just before that, or pass --steps {measurements.runs.candidate.taken_through(step - 1)}."
    )
    return Obstacle("start", message)


def _unseen_samples(measurements: Measurements, step: int, gaps: Sequence[Gap]) -> Obstacle | None:
    """A doubt if the samples were not seen and could explain the gaps. They could not explain a pattern."""
    if not gaps or measurements.data(step).is_seen or measurements.trace(step).enters_alike:
        return None
    if any(gap.mismatch or gap.drift or measurements.pattern(gap) for gap in gaps):
        return None
    return Obstacle(
        "unseen-samples",
        f"the {gaps[0].kind} of {gaps[0].whole.name} differs at step {step}, but no module is given data as an "
        "argument, so the runs may just see different samples. Pass each batch to an nn.Module, where it can be "
        "compared.",
    )


def _unstable(measurements: Measurements, step: int, gaps: Sequence[Gap]) -> Obstacle | None:
    """A doubt if the model has blown up, and magnifies rounding more than a jittered run can measure."""
    runs, gradients = measurements.runs, [gap for gap in gaps if gap.kind == "gradient"]
    most, largest = MOST_ROUNDINGS * runs.roundoff, largest_in_module(measurements.by_step.get(step, ()))

    def is_magnified(gap: Gap) -> bool:
        # A bias's gradient may rightly be all rounding. An error there still shows beside its module's largest.
        beside = largest[gap.whole.module] * root_count(gap)
        size = beside if gap.error > SHARP * beside > MARGIN**2 * gap.noise else gap.size
        return gap.overflows_under_jitter or MARGIN * gap.jitter > most * size

    if not gradients or not all(map(is_magnified, gradients)):
        return None
    if any(gap.mismatch or gap.drift or _is_telling(measurements, gap) for gap in gradients):
        return None
    return Obstacle(
        "edge",
        f"the gradient of {gradients[0].whole.name} differs at step {step}, but by then the reference is unstable: "
        f"one rounding in each op moves it too far to be measured. {sharper(runs)}",
    )


def _is_telling(measurements: Measurements, gap: Gap) -> bool:
    """Whether it has a pattern that a blow-up does not leave."""
    pattern = measurements.pattern(gap)
    return pattern is not None and pattern.cause != "not-finite"


def _update_against_gradient(runs: Runs, step: int, gaps: Sequence[Gap]) -> Obstacle | None:
    def is_premade(parts: Parts) -> bool:
        return any(update.is_premade for _, update in parts.updates(step))

    pairs = ((gap.whole.candidate, gap.whole.reference.in_run(runs.reference)) for gap in gaps)
    if not gaps or any(is_premade(ours) == is_premade(theirs) for ours, theirs in pairs):
        return None
    names = format_names(list(dict.fromkeys(gap.whole.name for gap in gaps)))
    return Obstacle(
        "optimizer",
        f"the optimizer of {names} receives gradients in one run and finished updates in the other, as DeepSpeed's "
        "Muon does under ZeRO. Those cannot be compared, so use ZeRO in both runs, or in neither.",
    )


def _guessed_order(measurements: Measurements, gaps: Sequence[Gap]) -> Obstacle | None:
    """A doubt if a shard whose place was guessed looks permuted, since a wrong guess would look the same."""
    for gap in gaps:
        pattern = measurements.pattern(gap) if gap.wrong and _is_guessed(gap.whole) else None
        if pattern and pattern.cause == "permutation":
            return _ask_for_hint(gap.whole)
    return None


def _guessed_blocks(measurements: Measurements, step: int) -> Obstacle | None:
    whole = doubtful_layout(measurements, step)
    return _ask_for_hint(whole) if whole and whole.candidate[0].basis is not Basis.PARTITION else None


def doubtful_layout(measurements: Measurements, step: int) -> Whole | None:
    """A tensor whose layout was guessed, if the forward passes part just where a wrong guess would make them."""
    guessed = [whole for whole in measurements.alignment.wholes if _is_guessed(whole, Basis.PARTITION)]
    parting = measurements.trace(step).forward if guessed else None
    if parting is None or parting.is_explained:
        return None
    called = {key.module for key in measurements.trace(step).reference}

    def may_reach(whole: Whole) -> bool:
        """A bare parameter, such as a stack of experts, may act anywhere inside the module that uses it."""
        user = next((module for module in lineage(whole.module) if module in called), "")
        return _is_guessed(whole) and (user in parting.after or is_inside(parting.module or "", user))

    just_before = (whole for whole in guessed if whole.module in parting.after)
    return next(just_before, None) or next(filter(may_reach, guessed), None)


def _guessed_numbers(measurements: Measurements, step: int, gaps: Sequence[Gap]) -> Obstacle | None:
    """A doubt if layers or experts were taken to be dealt out in blocks. Virtual stages deal them out in turn."""
    parts = ((whole, part) for whole in measurements.alignment.wholes for part in whole.candidate)
    guessed = [(whole, part.held) for whole, part in parts if part.basis is Basis.ORDER]
    guessed = [(whole, held) for whole, held in guessed if held.name != whole.first.name]
    if not guessed or _needs_no_places(measurements, step, gaps):
        return None
    lists = {_common_module(held.name, whole.first.name): (whole, held) for whole, held in guessed}
    trace = measurements.trace(step)
    found = next((pair for members, pair in lists.items() if _may_part_in(trace, members)), None)
    if found is None:
        return None
    whole, held = found
    rule = {"name": parent(held.name), "to": whole.module, "ranks": list(held.ranks)}
    message = (
        "the ranks count their layers or experts from 0 and draw them themselves, so they were taken to follow each "
        "other in the order of the ranks, and with that the runs differ. Either they are dealt out otherwise, or the "
        "script is wrong. Draw the whole model from one seed and keep each rank's part, or say which is which with "
        f"--hints FILE, as in {json.dumps({'version': 1, 'rename': [rule]})}."
    )
    return Obstacle("layout", message, whole.name)


def _common_module(first: str, second: str) -> str:
    return next(module for module in lineage(parent(first)) if is_inside(second, module))


def _may_part_in(trace: StepActivations, members: str) -> bool:
    """Whether the runs may first part in a list of modules. Each member's own output can agree in any order."""
    modules = [key.module for key in trace.reference]
    user = next((module for module in lineage(members) if module in modules), "")
    if any(found.holds for key, found in trace.forward_points if (key.module, key.point) == (user, "output")):
        return trace.forward is None  # Then it is coarse rounding that they agree within.
    first = next((at for at, module in enumerate(modules) if is_inside(module, members)), 0)
    return trace.forward is None or trace.forward.module in modules[first:]


def _without_a_place(measurements: Measurements, step: int, gaps: Sequence[Gap]) -> Obstacle | None:
    """A doubt if a parameter of the ranks matches none of the reference's, which then ran on other weights."""
    matching = measurements.alignment.matching
    strays = list(dict.fromkeys(held.name for held in matching.unplaced if held.is_parameter_in_use))
    vacant = (whole for whole in matching.wholes if not whole.candidate.cover(whole.shape))
    if not (strays and any(whole.first.is_parameter_in_use for whole in vacant)):
        return None
    message = (
        f"the runs differ, but the ranks' {format_names(strays)} could not be placed in the reference, which may be "
        "why. Give both runs one model, with the same shapes, and say with --hints FILE how the ranks name or cut it."
    )
    return None if _needs_no_places(measurements, step, gaps) else Obstacle("layout", message)


def _needs_no_places(measurements: Measurements, step: int, gaps: Sequence[Gap]) -> bool:
    """Whether the runs differ in a way that weights in the wrong place could not bring about."""
    trace = measurements.trace(step)
    if trace.forward:
        return trace.forward.is_explained
    if trace.forward_points and not measurements.runs.is_narrow:
        return True
    patterns = [measurements.pattern(gap) for gap in gaps if gap.kind == "gradient"]
    return bool(patterns) and all(found and found.cause in _OF_RIGHT_VALUES for found in patterns)


def _is_guessed(whole: Whole, *also: Basis) -> bool:
    return any(part.basis in (Basis.SHAPE, *also) for part in whole.candidate)


def _ask_for_hint(whole: Whole) -> Obstacle:
    message = (
        f"nothing says which part of {whole.name} each rank holds, so it was taken to be cut into plain blocks, and "
        "with that the runs differ. Either it is fused, or the script is wrong. Say how it is cut with --hints FILE, "
        "as in "
        f'{{"version": 1, "tensors": {{"{pattern_for(whole.name)}": {{"stride": 1}}}}}} for plain blocks, or with '
        '"sections": [32, 8, 8] for a fused QKV.'
    )
    return Obstacle("layout", message, whole.name)
