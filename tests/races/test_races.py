import ast
import io
import re
import textwrap
from pathlib import Path

import pytest

from refshard_sim.watch import compare_script, run_script
from tests.races.fsdp_waits import FOUND, IMPLIED, outcomes

SCRIPTS = Path(__file__).parent / "scripts"
CASES = sorted((Path(__file__).parents[1] / "data/races").glob("*.py"))


def findings_of(script, *args, nproc=2, **options):
    report = run_script(script, args, nproc=nproc, output=io.StringIO(), **options)
    assert report.findings or report.finished
    return report.findings


@pytest.fixture(scope="module")
def planted():
    """Each race's name, with its two marked lines and the findings between them."""
    script = SCRIPTS / "planted.py"
    lines, found = script.read_text().splitlines(), findings_of(script, keep_going=True)
    races = {}
    for node in ast.parse(script.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            numbers = range(node.lineno, node.end_lineno + 1)
            marked = [at for word in ("# earlier", "# later") for at in numbers if lines[at - 1].endswith(word)]
            races[node.name] = marked, [finding for finding in found if finding.line in numbers]
    assert sum(len(own) for _, own in races.values()) == len(found)
    return races


def test_each_planted_race_is_named_with_both_lines(planted):
    def told(finding):
        return finding.kind, finding.ranks, [finding.to_json()["other"]["line"], finding.line]

    expected = {name: [("race", (0, 1), marked)] if marked else [] for name, (marked, _) in planted.items()}
    assert {name: list(map(told, found)) for name, (_, found) in planted.items()} == expected
    assert sum(map(len, expected.values())) == 31


@pytest.mark.parametrize(
    ("race", "words"),
    [
        ("gradient_read_before_its_all_reduce", r"reads `gradient`, float32\[4\], on the default stream, .* NCCL's"),
        ("awaited_on_another_stream", r"Call wait\(\) on that all_reduce's work first, with the default stream"),
        ("side_stream_reads_early", r"Make the stream made at planted.py:\d+ wait for the default stream"),
        ("hook_reduces_on_a_stream_that_has_not_waited", r"in the backward pass of .*planted.py:\d+\) may still"),
        ("pinned_batch_refilled_before_its_copy", r"on the host, .* Call synchronize\(\) first"),
        ("pinned_batch_refilled_through_numpy", r"Before .*, the host writes to `staging`, .* through a numpy array"),
        ("freed_while_a_side_stream_reads", r"made at .*:\d+ and freed at .*:\d+, .* record_stream\(\)"),
    ],
)
def test_a_race_names_its_streams_its_tensor_and_its_wait(race, words, planted):
    assert re.search(words, planted[f"race_{race}"][1][0].message)


def test_with_their_waits_there_is_none():
    assert [finding.message for finding in findings_of(SCRIPTS / "planted.py", "--fixed", keep_going=True)] == []


@pytest.mark.parametrize("script", CASES, ids=lambda path: path.stem)
def test_each_case_gets_what_it_expects(script):
    assert [finding.kind for finding in findings_of(script)] == re.findall(r"# expect: kind (\w+)", script.read_text())
    assert "--fixed" not in script.read_text() or findings_of(script, "--fixed") == []


def test_compare_stops_at_a_race_and_needs_no_stand_in_for_gloo():
    comparison = compare_script(CASES[2], nproc=2, steps=2, device="cpu")
    (finding,) = comparison.findings
    assert (comparison.exit_status, finding.kind, finding.ranks, finding.to_json()["line"]) == (1, "race", (0, 1), 35)
    assert re.search(r"reads `piece`.* all_reduce at .*\.py:31 ", finding.message)


@pytest.mark.parametrize("path, options", [("narrow", {}), ("loaded", {"resume_args": ["resume"]})])
def test_compare_finds_a_race_on_a_path_that_only_a_later_run_takes(path, options):
    script = SCRIPTS / "later_runs.py"
    finding = compare_script(script, [path], nproc=2, steps=3, **options).findings[0]
    assert finding.kind == "race"
    assert script.read_text().splitlines()[finding.to_json()["line"] - 1].endswith(f"# {path}")


@pytest.mark.parametrize(
    "programs",
    [
        pytest.param(["ddp_with_a_hook", "fsdp1_prefetching", "fsdp2_hybrid"], id="some"),
        pytest.param([], id="all", marks=pytest.mark.long),
    ],
)
def test_torchs_trainers_overlap_without_a_race(programs):
    found = findings_of(SCRIPTS / "overlapping.py", *programs, nproc=4, keep_going=True)
    assert [finding.message + finding.detail for finding in found] == []


def test_ddps_private_mixed_precision_really_casts_the_weights_without_waiting_for_the_optimizer():
    found = findings_of(SCRIPTS / "overlapping.py", "racing_ddp_mixed_precision", keep_going=True)
    assert any(re.search(r"reads module.0.weight, .* while aten._foreach_add_", finding.message) for finding in found)


def test_a_wait_that_is_taken_out_of_fsdp2_is_found_or_changes_nothing():
    waits = ["collectives.foreach_reduce 1", "state._root_pre_forward 4"]
    assert [outcome for _, outcome, _ in outcomes(waits, ["fsdp2_plain"])] == [FOUND, IMPLIED]


MESSAGES = """
import torch, torch.distributed as dist
dist.init_process_group("nccl", {options})
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
mine, theirs = torch.ones(2, 32, 32, device="cuda")
after, before = (rank + 1) % world, (rank - 1) % world
for work in {calls}:
    work.wait()
"""
EAGER = "device_id=torch.device('cuda', int(__import__('os').environ['RANK']))"
RING = "[dist.irecv(theirs, before), dist.isend(mine, after)]"
IN_TURN = (
    "[call(tensor, peer) for call, tensor, peer in [(dist.isend, mine, after), (dist.irecv, theirs, before)][::{}]]"
)


@pytest.mark.parametrize(
    ("nproc", "options", "calls", "expected"),
    [
        (2, "", IN_TURN.format(1), "deadlock: .* runs its sends and receives in order"),
        (2, "", "[dist.isend(mine[0], after), dist.irecv(theirs[0], before)]", None),
        (3, "", RING, "deadlock: .* waits until both have reached it"),
        (3, EAGER, RING, "deadlock: .* runs its sends and receives in order"),
        (3, EAGER, IN_TURN.format("1 if rank else -1"), None),
        (2, "", "[dist.irecv(theirs, 0) if rank else dist.isend(mine.t(), 1)]", r"not-contiguous: .* order \[1, 0\]"),
        (2, "", "[dist.reduce_scatter_tensor(theirs[:16], mine.t(), async_op=True)]", "not-contiguous: .* wrong elem"),
    ],
)
def test_what_nccl_would_make_of_these_messages(nproc, options, calls, expected, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(MESSAGES).format(options=options, calls=calls))
    told = "\n".join(f"{finding.kind}: {finding.message}" for finding in findings_of(script, nproc=nproc))
    assert re.match(expected, told) if expected else not told
