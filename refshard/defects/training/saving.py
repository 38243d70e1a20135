"""Saving in mid-run, and loading."""

from refshard.cases.training import Block, Plan
from refshard.defects.symptom import Failure, Symptom, hangs_in
from refshard.defects.training.entry import case_of, entry, error_with, found
from refshard.defects.training.tensor_parallel import thawed

_FLAT, _FSDP2 = Plan("fsdp1", shards=2, flattens=True), Plan("fsdp2", shards=2)

ENTRIES = (
    entry(
        "flat-parameter-shares-its-step",
        "FSDP1 saves one step tensor for all parts of a flat parameter, so once loaded it counts for each of them.",
        case_of(_FLAT, optimizer="AdamW", save="full", next_plan=_FSDP2),
        lambda case, plan: (
            case.plan.flattens and (case.save == "full" or case.is_broadcast) and case.optimizer != "SGD"
        ),
        symptom=found(
            "after the load, the optimizer's count is too high",
            lambda finding, case, plan: (
                plan == case.next_plan and finding["step"] == 1 and finding["kind"] in ("optimizer-state", "parameter")
            ),
        ),
    ),
    entry(
        "broadcast-of-model-and-optimizer",
        "set_state_dict takes a rank with an empty model_state_dict to load no model, though rank 0 broadcasts one.",
        case_of(_FSDP2, save="broadcast-together", next_plan=_FSDP2),
        lambda case, plan: case.save == "broadcast-together",
        symptom=hangs_in("rank 0 waits in the broadcast of the model's state", "_broadcast_state_dict"),
        failure=Failure.HANG,
    ),
    entry(
        "fsdp1-offloads-from-the-cpu",
        "On CPUs, FSDP1's full state dict with cpu_offload frees the gathered weights, and then reads them.",
        case_of(Plan("fsdp1", shards=2, units="layers"), save="broadcast", next_plan=_FSDP2),
        lambda case, plan: case.plan.data == "fsdp1" and case.is_broadcast and case.device == "cpu",
        symptom=Symptom("a crash in FSDP1's state-dict hook", lambda seen: "_full_post_state_dict_hook" in seen.report),
        failure=Failure.CRASH,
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
        error=error_with(r"_checkpoint_wrapped_module\S*' in checkpoint", "_split_optim_state_dict"),
    ),
)
