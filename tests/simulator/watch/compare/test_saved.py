"""What a script saves, against the weights that it had trained by then."""

import numpy as np
import pytest

from refshard.dtypes import as_dtype
from refshard.training import compare_records
from refshard.training.records.reader import Record
from refshard.training.records.saves import SAVES, Save, SavedTensor
from refshard.training.records.schema import Declared, Place
from refshard.training.records.writer import RankWriter
from refshard.training.wording import describe
from refshard_sim.capture.training.channels import saved
from tests.simulator.watch.releases import needs_average
from tests.training.records import drawn, write_record

TENSOR_PARALLEL = """
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
DIMS = {"0.weight": 0, "0.bias": 0, "2.weight": 1}
model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 4, bias=False))
for name, tensor in model.named_parameters():
    tensor.data = own(tensor.data, DIMS[name]).clone()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for _ in range(2):
    Summed.apply(model(torch.randn(8, 6, generator=data))).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
state, every = model.state_dict(), [None] * world
dist.all_gather_object(every, state)
def joined(states):
    return {name: torch.cat([state[name] for state in states], dim) for name, dim in DIMS.items()}
"""


def files_in(comparison, opening):
    notes = " ".join(note for note in comparison.notes if note.startswith(opening))
    return [part.split()[-1] for part in notes.split(" (")[:-1]]


@pytest.fixture(autouse=True)
def in_the_scripts_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@needs_average
def test_right_saves_of_every_format_are_checked_and_pass(passes, tmp_path):
    comparison = passes(
        """
        import io, threading
        import torch.distributed.checkpoint as dcp
        from safetensors.torch import save_file
        from torch.distributed.fsdp import fully_shard
        model, group = fully_shard(mlp()), dist.new_group()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        def gathered():
            return {name: tensor.full_tensor().clone() for name, tensor in model.state_dict().items()}
        torch.save(gathered(), "start.pt")
        fit(model, optimizer, 1)
        first = gathered()
        future = dcp.async_save(model.state_dict(), checkpoint_id="async", process_group=group)
        fit(model, optimizer, 1)
        future.result()
        dcp.save({"model": model.state_dict(), "step": 2}, checkpoint_id="unfinished")
        torch.save(model.state_dict(), f"shard-{rank}.pt")
        state = gathered()
        torch.save({"module." * rank + name: tensor for name, tensor in state.items()}, "by-all.pt")
        if rank == 0:
            os.rename("unfinished", "distributed")
            save_file({name: tensor.half() for name, tensor in state.items()}, "half.safetensors")
            with open("deleted.pt", "wb") as file:
                torch.save({"model": state, "optimizer": optimizer.state_dict()}, file)
            os.remove("deleted.pt")
            for name, value in {"last.pt": state, "best.pt": first}.items():
                torch.save(value, name)
            torch.save(torch.randn(3), "noise.pt")
            thread = threading.Thread(target=lambda: torch.save(state, "thread.pt"))
            thread.start()
            thread.join()
        """
    )
    checked = ["async", "distributed", "shard-0.pt", "by-all.pt", "half.safetensors", "deleted.pt", "last.pt"]
    assert files_in(comparison, "Saved with") == checked
    assert files_in(comparison, "Saved, and not checked") == ["best.pt", "thread.pt"]
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_each_wrong_way_to_save_plain_shards_is_found(compared):
    comparison = compared(
        TENSOR_PARALLEL
        + """
torch.save(state, f"right-{rank}.pt")
torch.save(model, "by-all.pt")
dcp.save(state, checkpoint_id="distributed")
if rank == 0:
    save_file(joined(every), "right.safetensors")
    save_model(model, "own.safetensors")
    torch.save(joined(every[::-1]), "unfinished.pt")
    os.replace("unfinished.pt", "reversed.pt")
    torch.save({"0.weight": torch.cat([state["0.weight"] for state in every], 1)}, "other-dim.pt")
"""
    )
    found = {(finding.headline.split()[2], finding.kind, finding.cause) for finding in comparison.findings}
    assert found == {
        ("by-all.pt", "saved", "missing"),
        ("distributed", "saved", "missing"),
        ("own.safetensors", "saved", "missing"),
        ("reversed.pt", "saved", "misplaced"),
        ("other-dim.pt", "saved", "misplaced"),
    }


def test_a_save_before_the_last_gather_is_stale(compared):
    comparison = compared(
        """
        model = mlp()
        tensors = list(model.parameters())
        shards = [nn.Parameter(tensor.data.view(world, -1)[rank]) for tensor in tensors]
        optimizer = torch.optim.AdamW(shards, 1e-2)
        def gather(into):
            for tensor, shard in zip(into, shards):
                dist.all_gather(list(tensor.data.view(world, -1)), shard.data.clone())
        model.register_forward_pre_hook(lambda *_: gather(tensors))
        for _ in range(3):
            model.zero_grad()
            loss_of(model).backward()
            average(tensors)
            for tensor, shard in zip(tensors, shards):
                shard.grad = tensor.grad.view(world, -1)[rank]
            optimizer.step()
        state = copy.deepcopy(model.state_dict())
        gather(state.values())
        if rank == 0:
            torch.save(state, "right.pt")
            torch.save(model.state_dict(), "model.pt")
        """,
        steps=5,
    )
    first = comparison.findings[0]
    assert (len(comparison.findings), first.kind, first.cause, first.ranks) == (4, "saved", "stale", (1,))
    assert first.lines[:2] == [
        f"step 3: model.pt (script.py:{first.to_json()['line']}) has stale values of 0.weight",
        "The part of rank 1 is as it was after step 2.",
    ]


def test_a_line_that_saves_much_is_recorded_once(passes):
    comparison = passes(
        f"""
        model = DDP(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            fit(model, optimizer, 1)
            if rank == 0:
                torch.save(model.state_dict() | {{"table": torch.zeros({saved.MOST_BYTES_OF_A_LINE // 8})}}, "large.pt")
        """
    )
    assert [note.split(") ")[1][:10] for note in comparison.notes if note.startswith("Saved")] == [
        "in step 1.",
        "in step 2:",
    ]


# Records made by hand, of three steps. A file is a name, its tensors, and perhaps more fields of its `Save`.

MODEL = {name: (drawn(at, 4, 4), drawn(at + 9, 4, 4)) for at, name in enumerate(["0.weight", "1.weight"])}
DECLARED = dict.fromkeys(MODEL, Declared("parameter", is_optimized=True))
STAGES = [{"0.weight": tensor} for tensor in MODEL.values()]


@pytest.fixture
def judged(tmp_path):
    def judge(of_reference, of_ranks, ranks=(MODEL, MODEL), step=3):
        """Each function gives a rank's files, from the rank and its weights by step."""
        for name, tensors, files_of in (("one", [MODEL], of_reference), ("two", ranks, of_ranks)):
            record = Record(write_record(tmp_path / name, tensors, steps=3, declared=DECLARED))
            for rank in record.ranks:
                steps = [record.step(number)[rank].values for number in range(4)]
                weights = [{key: record.load(rank, stored) for key, stored in values.items()} for values in steps]
                writer = RankWriter(tmp_path / f"{name}-saves", rank)
                writer.step = 4
                for file, state, *more in files_of(rank, weights):
                    stored = tuple(SavedTensor(key, writer.store(value.copy())) for key, value in state.items())
                    fields = {"site": "a", "tensors": stored} | dict(*more)
                    writer.append(
                        SAVES, Save(step, Place("t.py", 7), path=f"h:/{file}", name=file, time=rank, **fields)
                    )
            for path in (tmp_path / f"{name}-saves").glob("*/*"):
                path.rename(record.folder / path.parent.name / path.name)
        return compare_records(tmp_path / "one", tmp_path / "two")

    return judge


def last(rank, weights):
    return [] if rank else [("m.pt", weights[3])]


def changed(change):
    return lambda rank, weights: [] if rank else [("m.pt", change(weights))]


def each_tensor(change, step=3):
    return changed(lambda weights: {key: change(value) for key, value in weights[step].items()})


def narrow(value):
    return value.astype(as_dtype("bfloat16"))


@pytest.mark.parametrize(
    ("of_ranks", "cause"),
    [
        (changed(lambda weights: weights[0]), "stale"),
        (each_tensor(narrow, step=0), "stale"),
        (changed(lambda weights: weights[3] | {"1.weight": weights[2]["1.weight"]}), "stale"),
        (changed(lambda weights: {"0.weight": weights[3]["0.weight"]}), "missing"),
        (changed(lambda weights: dict(zip(reversed(MODEL), weights[3].values()))), "misplaced"),
        (each_tensor(lambda value: value * np.float32([[1], [1], [0], [0]])), "missing"),
        (each_tensor(lambda value: np.concatenate([value[:2], value[:2]])), "misplaced"),
        (each_tensor(lambda value: np.concatenate([value, value])), "misplaced"),
        (each_tensor(lambda value: 2 * value), "scaled"),
        (each_tensor(lambda value: value + np.float32(1e-4)), "unknown"),
        (lambda rank, weights: [("m.pt", {} if rank else weights[3])], "missing"),
    ],
)
def test_a_wrong_file_is_found_with_its_cause(judged, of_ranks, cause):
    assert {(finding.kind, finding.cause) for finding in judged(last, of_ranks).findings} == {("saved", cause)}


def stage_files(rank, weights):
    return [(f"stage-{rank}.pt", weights[3])]


@pytest.mark.parametrize(
    ("of_reference", "of_ranks", "ranks"),
    [
        (last, each_tensor(narrow), (MODEL, MODEL)),
        (last, each_tensor(lambda value: np.pad(value, ((0, 4), (0, 0)))), (MODEL, MODEL)),
        (last, changed(lambda weights: {f"_orig_mod.{key}": one for key, one in weights[3].items()}), (MODEL, MODEL)),
        (*[changed(lambda weights: {"1.weight": weights[3]["1.weight"]})] * 2, (MODEL, MODEL)),
        (stage_files, stage_files, STAGES),
        (stage_files, lambda rank, weights: [(f"stage-{rank}.pt", weights[3], {"site": "ab"[rank]})], STAGES),
    ],
)
def test_a_right_file_is_checked_and_passes(judged, of_reference, of_ranks, ranks):
    comparison = judged(of_reference, of_ranks, ranks)
    assert (comparison.exit_status, comparison.warnings) == (0, []), describe(comparison)
    assert (len(files_in(comparison, "Saved with")), files_in(comparison, "Saved, and not")) == (1, [])


def test_one_stage_under_the_models_name_is_not_made_up_for_by_another_checkpoint(judged):
    def of_ranks(rank, weights):
        return [*last(rank, weights), (f"stage-{rank}.pt", weights[3], {"site": "b"})]

    (finding,) = judged(last, of_ranks, STAGES).findings
    assert (finding.name, finding.cause, finding.ranks) == ("1.weight", "missing", (1,))


def test_a_model_that_no_rank_saves_is_a_warning(judged):
    comparison = judged(changed(lambda weights: weights[2]), lambda *_: [], step=2)
    assert (comparison.exit_status, [warning.kind for warning in comparison.warnings]) == (0, ["not-saved"])


def test_a_whole_copy_of_an_earlier_step_is_only_a_warning(judged):
    comparison = judged(last, changed(lambda weights: weights[1]))
    assert (comparison.exit_status, [warning.kind for warning in comparison.warnings]) == (0, ["saved-earlier"])


@pytest.mark.parametrize(
    ("of_ranks", "why"),
    [
        (lambda rank, _: [("m.pt", {}, {"unread": dict.fromkeys(MODEL, "it is too large")})], "it is too large"),
        (changed(lambda weights: {"flat": np.concatenate(list(weights[3].values()), None)}), "flat, of 32"),
        (lambda *_: [], "only the reference"),
    ],
)
def test_what_was_not_checked_is_said(judged, of_ranks, why):
    comparison = judged(last, of_ranks)
    assert comparison.exit_status == 0
    assert [note for note in comparison.notes if note.startswith("Saved") and why in note] == comparison.notes
    assert comparison.notes


def test_flat_buckets_are_not_asked_for_a_tensor_that_fills_one_of_the_references(passes):
    body = """
    fit(DDP(net := mlp()), steps=2)
    weights = [weight.detach().flatten() for weight in net.parameters()]
    buckets = [torch.cat(weights[:3]), weights[3]] if world == 1 else [own(torch.cat(weights))]
    torch.save({"buckets": buckets}, f"{rank}.pt")
    """
    passes(body)


def test_an_unknown_flat_tensor_in_a_list_hides_no_stale_matrix_beside_it(first_finding):
    finding = first_finding("""
    first = (net := mlp())[0].weight.detach().clone()
    fit(DDP(net), steps=2)
    weights = [first if is_wrong else net[0].weight, net[2].weight]
    if rank == 0:
        torch.save([*weights, torch.arange(5.0)], "model.pt")
    """)
    assert (finding.kind, finding.name, finding.cause) == ("saved", "0.weight", "stale")
