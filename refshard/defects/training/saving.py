"""Saving in mid-run, and loading."""

from typing import Any

from refshard.cases.training import Block, Net, Plan, TrainingCase
from refshard.defects.symptom import Failure, Symptom, hangs_in
from refshard.defects.training.entry import case_of, entry, error_with, found, has_short_cut
from refshard.defects.training.tensor_parallel import thawed

_FLAT, _FSDP2 = Plan("fsdp1", shards=2, flattens=True), Plan("fsdp2", shards=2)
_DTENSORS = Plan(tensor=2, tensor_style="dtensor", embedding_dim=1)


def _is_unsharded(plan: Plan) -> bool:
    """FSDP1 takes NO_SHARD, and with use_orig_params then skips its state-dict hooks' gathering."""
    return plan.data == "fsdp1" and plan.shards == 1 and not plan.flattens


def _is_of_loaded_state(finding: dict[str, Any], case: TrainingCase, plan: Plan) -> bool:
    return plan == case.next_plan and finding["step"] == 1 and finding["kind"] in ("optimizer-state", "parameter")


ENTRIES = (
    entry(
        "flat-parameter-shares-its-step",
        "FSDP1 saves one step tensor for all parts of a flat parameter, so once loaded it counts for each of them.",
        case_of(_FLAT, optimizer="AdamW", save="full", next_plan=_FSDP2),
        lambda case, plan: case.plan.flattens and case.has_full_state and case.optimizer != "SGD",
        symptom=found("after the load, the optimizer's count is too high", _is_of_loaded_state),
    ),
    entry(
        "broadcast-of-model-and-optimizer",
        "set_state_dict takes a rank with an empty model_state_dict to load no model, though rank 0 broadcasts one.",
        case_of(_FSDP2, save="broadcast-together", next_plan=_FSDP2),
        lambda case, plan: case.save == "broadcast-together",
        symptom=hangs_in("rank 0 waits in the broadcast of the model's state", "_broadcast_state_dict"),
        failures=(Failure.HANG,),
    ),
    entry(
        "fsdp1-offloads-from-the-cpu",
        "On CPUs, FSDP1's full state dict with cpu_offload frees the gathered weights, and then reads them.",
        case_of(Plan("fsdp1", shards=2, units="layers"), save="broadcast", next_plan=_FSDP2),
        lambda case, plan: case.plan.data == "fsdp1" and case.is_broadcast and case.device == "cpu",
        symptom=Symptom("a crash in FSDP1's state-dict hook", lambda seen: "_full_post_state_dict_hook" in seen.report),
        failures=(Failure.CRASH,),
        error=error_with("setStorage: sizes .* for storage of size 0", "fsdp/_state_dict_utils"),
        releases=("2.13",),
    ),
    entry(
        "optimizer-state-of-unused-parameter",
        "A load asks for optimizer state for all that could train, and what never had a gradient has none.",
        case_of(_FSDP2, Block(has_unused=True), save="sharded", next_plan=_FSDP2),
        lambda case, plan: case.save and (case.net.has_unused or thawed(case, case.next_plan)),
        error=r"Missing (key in checkpoint state_dict: \S*state\.|optimizer state for parameter '(?!\S*_wrapped))",
    ),
    entry(
        "flat-parameter-keeps-wrapper-in-names",
        "Loading an optimizer into FSDP1's flat parameter looks for names that still have the checkpoint wrapper's.",
        case_of(_FLAT, save="full", next_plan=Plan("fsdp1", shards=2, flattens=True, recompute="plain")),
        lambda case, plan: case.save and plan.flattens and plan.recompute and not plan.recomputes_outside,
        error=error_with(
            r"(KeyError:|parameter) '\S*_checkpoint_wrapped_module", "_(split|rekey_sharded|unflatten)_optim_state_dict"
        ),
    ),
    entry(
        "fsdp1-offloads-moments-from-the-cpu",
        "On CPUs, FSDP1's optimizer state with cpu_offload is no copy, so the next state to be gathered overwrites it.",
        case_of(Plan("fsdp1", shards=2), optimizer="AdamW", save="broadcast", next_plan=_FSDP2),
        lambda case, plan: case.plan.data == "fsdp1" and case.is_broadcast and case.device == "cpu",
        symptom=found(
            "after the load, the optimizer's state is wrong and the gradients are right", _is_of_loaded_state
        ),
        releases=("2.16",),
    ),
    entry(
        "broadcast-of-tied-flat-parameter",
        "A broadcast into FSDP1's flat parameters looks for a tied weight under its second name, and finds none.",
        case_of(_FSDP2, net=Net(is_tied=True), save="broadcast", next_plan=_FLAT),
        lambda case, plan: case.is_broadcast and case.next_plan.flattens and case.net.is_tied,
        error=error_with("KeyError", "in _broadcast_state_dict"),
    ),
    entry(
        "momentum-stays-partial",
        "SGD starts its momentum as a copy of the gradient, so a Partial gradient gives state that no save takes.",
        case_of(_DTENSORS, Block(8, has_bias=True), length=3, save="sharded", next_plan=_DTENSORS),
        lambda case, plan: case.save and case.optimizer == "SGD" and case.plan.tensor_style and not case.plan.data,
        error="checkpointing related operations are not supported for DTensor with partial placements",
        releases=("2.16",),
    ),
    entry(
        "fsdp1-unsharded-offload-drops-the-load",
        "Unsharded FSDP1 pins a copy of offloaded weights, loads into the original, and then goes on from the copy.",
        case_of(_FSDP2, device="cuda", save="sharded", next_plan=Plan("fsdp1", replicas=2, offloads=True)),
        lambda case, plan: case.save and plan == case.next_plan and _is_unsharded(plan) and plan.offloads,
        symptom=found(
            "after the load, the weights are not those that were saved",
            lambda finding, case, plan: finding["kind"] == "parameter" and finding["step"] == 0,
        ),
    ),
    entry(
        "fsdp1-unsharded-hides-unused-unit",
        "A unit of unsharded FSDP1 whose own parameters get no gradient keeps plain views in their place for good.",
        case_of(Plan("fsdp1", replicas=2, units="layers"), Block(has_unused=True), save="full", next_plan=_FSDP2),
        lambda case, plan: case.save and _is_unsharded(plan) and plan.units == "layers" and case.net.has_unused,
        error=r"FSDP assumes \S+ is in the state_dict",
    ),
    entry(
        "broadcast-into-wrapped-flat-parameter",
        "A broadcast into FSDP1's flat parameters looks for weights under names that lack the checkpoint wrapper's.",
        case_of(_FSDP2, save="broadcast", next_plan=Plan("fsdp1", shards=2, flattens=True, recompute="plain")),
        lambda case, plan: case.is_broadcast and plan.flattens and plan.recompute and not plan.recomputes_outside,
        error=error_with("KeyError", "in _broadcast_state_dict"),
    ),
    entry(
        "fsdp2-gathers-reshaped-empty-shard",
        "A frozen shard with no elements keeps FSDP2's shape (0, 0), so ranks gather tensors of different sizes.",
        case_of(
            Plan("fsdp2", shards=2, tensor=2, tensor_style="dtensor", embedding_dim=1),
            Block(hidden=1, frozen="all"),
            save="full",
            next_plan=Plan("fsdp2", shards=4),
        ),
        lambda case, plan: (
            case.has_full_state and plan == case.plan and plan.data == "fsdp2" and has_short_cut(case, plan)
        ),
        symptom=Symptom("ranks wait or abort in gathering the state", lambda seen: "_gather_state_dict" in seen.report),
        failures=(Failure.HANG, Failure.CRASH),
        error=error_with("in _maybe_unpad_tensor", "in _gather_state_dict"),
    ),
)
