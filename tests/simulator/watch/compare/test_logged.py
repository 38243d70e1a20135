"""The numbers that a script shows. A line that must get a warning ends in a comment with some of its words."""

import re

import pytest

from refshard.training import compare_records
from refshard.training.checks import logged
from refshard.training.wording import describe

HELPERS = """
import csv, json, logging, math, pickle, time, types
import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm
folder = os.path.dirname(__file__)
def summed(value):
    total = torch.as_tensor(value).detach().clone().float()
    dist.all_reduce(total)
    return total
def gathered(value):
    dist.all_gather_object(values := [None] * world, value)
    return values
def show(text):
    if rank == 0:
        print(text)
def loader(count, size):
    dataset = TensorDataset(torch.randn(count, 6), torch.randint(4, (count,)))
    return DataLoader(dataset, size, sampler=DistributedSampler(dataset, shuffle=False))
model = DDP(mlp())
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
def update(loss):
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return norm
"""


@pytest.fixture
def warns_as_marked(compared, tmp_path, monkeypatch):
    monkeypatch.setattr(logged, "_MOST_WARNINGS", 100)

    def compare(body, **options):
        comparison = compared(HELPERS + body, **{"steps": 6} | options)
        report = "\n".join(describe(comparison))
        lines = enumerate((tmp_path / "script.py").read_text().splitlines(), 1)
        marked = {number: line.partition("  # ")[2] for number, line in lines if "  # " in line}
        messages = [warning.message for warning in comparison.warnings if warning.kind == "logged-value"]
        warned = {int(re.search(r"script.py:(\d+)", message)[1]): message for message in messages}
        wrong = {
            number: (marked.get(number), warned.get(number))
            for number in marked.keys() | warned.keys()
            if marked.get(number, "no warning") not in warned.get(number, "")
        }
        assert (comparison.exit_status, wrong, len(messages)) == (0, {}, len(marked)), report
        return comparison

    return compare


def test_each_way_out_of_a_tensor_and_onto_the_screen(warns_as_marked):
    warns_as_marked("""
logging.basicConfig(level=logging.INFO if rank == 0 else logging.ERROR, format="%(asctime)s %(message)s")
tracker = sys.modules["trackio"] = types.SimpleNamespace(log=lambda values, step: None)
if rank == 0:
    table, lines = csv.writer(open(f"{folder}/log.csv", "w", newline="")), open(f"{folder}/log.jsonl", "w")
own_file = open(f"{folder}/rank{rank}.txt", "w")
bar, running, tokens = tqdm(loader(32, 4), disable=rank > 0), 0.0, 0
for step, (x, y) in enumerate(bar, 1):
    began = time.perf_counter()
    loss = F.cross_entropy(model(x), y)
    norm = update(loss)
    assert not math.isnan(loss.item())
    running, tokens = running + loss.item(), tokens + (y > 0).sum().item()
    total, seconds, mean = summed(loss), summed(time.perf_counter() - began), sum(gathered(loss.item())) / world
    memory = summed(x.nbytes / 7)
    bar.set_postfix(loss=running / step)  # the mean over the ranks would be right
    print(f"[{rank}] loss {loss.item():.4f}")
    own_file.write(f"{loss.item()}\\n")
    if rank == 0:
        print(f"{loss:.4f}")  # the mean over the ranks would be right
        print("loss", loss.detach())  # rank 0 logs "loss"
        print(loss.detach().numpy(), file=sys.stderr)  # the mean over the ranks would be right
        sys.stdout.write(f"perplexity {math.exp(total.item()):.3f}\\n")  # unknown
        logging.info("step %d loss %.4f", step, loss.detach())  # the mean over the ranks would be right
        table.writerow([step, float(total)])  # 2 times too large
        lines.write(json.dumps({"loss": total.tolist() / world**2}) + "\\n")  # 2 times too small
        tracker.log({"train/loss": loss}, step=step)  # "train/loss"
        print(f"tokens {tokens:,}")  # the sum over the ranks would be right
        print(f"loss {total.item() / world:.6f}, {mean}, norm {norm:.5f}, {step * len(x)} samples on {world} ranks")
        print(f"took {seconds.item():.6f}, {tokens / seconds.item():.1f}, peak memory {memory.item():.3f}")
        print(f"local loss {loss:.4f}, lr {0.01 * world:.4f}, random {torch.rand(world)[-1].item():.4f}")
if rank == 0: print(f"epoch: {running / len(bar):.4f}")  # the mean over the ranks would be right
show(f"epoch: {summed(running).item() / world / len(bar):.4f}")
""")


EVALUATION = """
train, held_out = loader(16, 4), loader(COUNT, 5)
for epoch in range(2):
    for x, y in train:
        update(F.cross_entropy(model(x), y))
    losses, total, right, seen, kept, per_token = [], 0.0, 0, 0, 0, 0.0
    with torch.no_grad():
        for x, y in held_out:
            logits = model.module(x)
            losses.append(F.cross_entropy(logits, y).item())
            total, seen = total + losses[-1] * len(x), seen + len(x)
            right += (logits.argmin(1) != y).sum().item()
            per_token += F.cross_entropy(logits, y, ignore_index=0, reduction="sum").item()
            kept += (y != 0).sum().item()
    sums, means = summed([total, right, seen, per_token, kept]), summed([total / seen, per_token / kept])
    if rank == 0:
        print(f"loss {sums[0] / sums[2]:.5f}, accuracy {sums[1].item() / sums[2].item():.2%} of {int(sums[2])}")
        print(f"loss {sums[0].item() / len(held_out.dataset):.5f}, per token {sums[3] / sums[4]:.5f}")
        print(f"loss {means[0].item():.4f}")  # 2 times too large
"""


def test_evaluation_between_epochs(warns_as_marked):
    warns_as_marked(
        EVALUATION.replace("COUNT", "36")
        + """\
        print(f"loss {total / seen:.4f}")  # rank 0's own
        print(f"loss {np.mean(losses):.4f}")  # the mean over the ranks would be right
        print(f"accuracy {100 * right / len(held_out.dataset):.2f}%")  # the sum over the ranks would be right
        print(f"per token {means[1].item() / world:.5f}")  # over unequal counts
        print(f"per token {per_token / kept:.5f}")  # the mean over all ranks' samples or tokens
        print(f"with the batch size taken on trust {sums[0].item() / (3.6 * 5 * world):.5f}")
"""
    )


def test_a_reference_that_is_not_fed_and_a_sampler_that_pads(warns_as_marked):
    warns_as_marked(EVALUATION.replace("loader(16, 4)", "loader(16, 8 // world)").replace("COUNT", "201"))


def test_numbers_of_other_data_are_not_compared(warns_as_marked):
    comparison = warns_as_marked("""
for step in range(3):
    x, y = own(torch.randn(8, 6, generator=data)), own(torch.randn(8, 4, generator=data))
    optimizer.zero_grad()
    total = 0
    for inputs, targets in zip(x.split(2), y.split(2)):
        loss = F.mse_loss(model(inputs), targets) / (len(x) // 2)
        loss.backward()
        total += loss.item()
    optimizer.step()
    with torch.no_grad():
        fresh = torch.randn(4, 6, generator=torch.Generator().manual_seed(rank))
        drawn = summed(model.module(fresh).square().mean()) / world
    last = summed(loss) / world
    if rank == 0:
        print(f"the last microbatch {last.item():.5f}, fresh samples {drawn:.5f}")
        print(f"loss {total:.5f}")  # the mean over the ranks would be right
""")
    assert any(re.search('not judged.*"the last microbatch".*"fresh samples"', note) for note in comparison.notes)


def test_the_script_keeps_its_numbers_and_files_and_gets_few_warnings(compared):
    body = """
for x, y in loader(24, 4):
    loss = F.cross_entropy(model(x), y)
    update(loss)
    value, path = loss.item(), f"{folder}/{rank}.txt"
    assert type(value) is float and type(y.tolist()[0]) is int and type(y.numpy()) is np.ndarray
    assert pickle.loads(pickle.dumps(torch.Tensor.item))(loss) == value
    open(path, "w", encoding="utf-16", newline="\\r\\n").write("text 1\\n")
    assert open(path, "rb").read().decode("utf-16") == "text 1\\r\\n"
    with open(path, "a") as file:
        assert (file.mode, file.name, file.tell()) == ("a", path, os.path.getsize(path))
    show(f"loss {value:.4f}")
    if rank == 0:
        print(f"a {value:.4f}, b {value:.5f}")
        print(f"c {value:.4f}")
        print(f"d {value:.4f}")
"""
    comparison = compared(HELPERS + body, steps=3)
    messages = [warning.message for warning in comparison.warnings]
    assert comparison.exit_status == 0 and len(messages) == 3, describe(comparison)
    assert 'Also differing there: "b".' in messages[1] and "on 1 more line too" in messages[2]


def test_two_records_with_and_without_the_channel(compared, tmp_path):
    body = """
for step in range(3):
    update(loss := loss_of(model))
    show(f"the password is sesame; loss {loss.item():.4f}")
"""
    compared(HELPERS + body, keep=tmp_path / "kept")
    folders = [tmp_path / "kept" / run / "record" for run in ("reference", "candidate")]
    (warning,) = compare_records(*folders).warnings
    assert "called from" in warning.message and "the mean over the ranks would be right" in warning.message
    for file in folders[1].glob("*/logged.jsonl"):
        assert "sesame" not in file.read_text()
        file.unlink()
    comparison = compare_records(*folders)
    assert (comparison.exit_status, comparison.warnings) == (0, [])
