"""The reference is given only what both runs drew at random. Each fault here is one that giving it would hide."""

import pytest

from tests.simulator.watch.releases import needs_average, needs_jit

SHARDED = """
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
torch.manual_seed(5)
torch.save(mlp().state_dict(), f"pretrained-{rank}.pt")
torch.manual_seed(rank)
model = mlp()
if rank == 0 and "wrong" in sys.argv:
    model.load_state_dict(torch.load("pretrained-0.pt"))
if "flat" in sys.argv:
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
else:
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (world,)))
fit(model)
"""


@pytest.mark.parametrize("style", [pytest.param("dtensor", marks=needs_average), "flat"])
def test_ranks_may_draw_their_own_shards_but_all_must_load(passes, first_finding, style):
    assert "was given theirs" in passes(SHARDED, style).notes[0]
    finding = first_finding(SHARDED, style)
    assert (finding.step, finding.cause, finding.ranks) == (0, "not-loaded", (1,))


@pytest.mark.parametrize(
    "load",
    [
        "parameter.data = values",
        "parameter.data.copy_(values)",
        "parameter.data.copy_(torch.frombuffer(bytearray(values.numpy().tobytes()), "
        "dtype=values.dtype).view_as(values))",
    ],
)
def test_weights_that_are_loaded_by_hand_in_the_reference_alone(first_finding, load):
    script = f"""
    model = DDP(mlp()) if world > 1 else mlp()
    pretrained = {{name: torch.randn_like(values) / 4 for name, values in mlp().state_dict().items()}}
    for name, parameter in model.named_parameters():
        if (values := pretrained.get(name)) is not None:
            {load}
    fit(model)
    """
    assert first_finding(script).cause == "not-loaded"


def test_a_frozen_model_must_come_from_the_rank_that_has_the_references(passes, first_finding):
    script = """
    torch.manual_seed(100 + rank)
    teacher = mlp().requires_grad_(False)
    for parameter in teacher.parameters():
        dist.broadcast(parameter.data, int(is_wrong))
    model = DDP(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.randn(3, 8, 6, generator=data):
        with torch.no_grad():
            target = teacher(own(batch))
        F.mse_loss(model(own(batch)), target).backward()
        optimizer.step()
    """
    assert "teacher.0.weight" in passes(script).compared
    finding = first_finding(script)
    assert (finding.name, finding.cause) == ("teacher.0.weight", "not-loaded")


OWN_SHARDS = """
import numpy as np
torch.manual_seed(10 + rank)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 512 // world), nn.Linear(512 // world, 4, bias=False)
    def forward(self, x):
        return Summed.apply(self.down(self.up(x).tanh()))
model = Net()
weight = model.down.weight.data
{}
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.randn(3, 8, 6, generator=data):
    model(batch).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        ("weight.normal_(0, 0.02 * (300 if is_wrong else 1))", "spread"),
        ("weight.normal_(0, 0.02 * (2 if is_wrong and rank else 1))", "spread"),
        ("weight.normal_(0.1 * is_wrong, 0.02)", "spread"),
        (
            "weight.copy_(torch.from_numpy(np.random.default_rng(0 if is_wrong else rank).normal(0, 0.02, "
            "weight.shape)))",
            "clones",
        ),
    ],
)
def test_shards_must_be_drawn_alike_and_apart(first_finding, draw, cause):
    finding = first_finding(OWN_SHARDS.format(draw))
    assert (finding.name, finding.cause) == ("down.weight", cause)


def test_shards_that_numpy_draws(passes):
    passes(
        OWN_SHARDS.format("weight.copy_(torch.from_numpy(np.random.default_rng(rank).normal(0, 0.02, weight.shape)))")
    )


def test_a_scale_that_follows_the_shards_fan_in_is_a_warning_that_strict_makes_a_finding(passes, compared):
    document = passes(OWN_SHARDS.format(""), warnings=["start-spread"]).to_json()
    assert document["findings"] == [] and "down.weight" in document["warnings"][0]["message"]
    strict = compared(OWN_SHARDS.format(""), strict=True)
    assert (strict.exit_status, [finding.kind for finding in strict.findings]) == (1, ["start-spread"])


def test_a_meta_model_must_be_initialised_on_its_gpus(passes, first_finding):
    script = """
    from torch.distributed.fsdp import fully_shard
    torch.cuda.set_device(rank)
    with torch.device("meta"):
        model = mlp()
    fully_shard(model, mesh=dist.init_device_mesh("cuda", (world,))).to_empty(device="cuda")
    for layer in (model[0],) if is_wrong else (model[0], model[2]):
        layer.reset_parameters()
    fit(model)
    """
    passes(script)
    finding = first_finding(script)
    assert (finding.name, finding.cause) == ("2.weight", "missing")


def test_what_is_made_from_one_draw_must_be_equal(first_finding):
    finding = first_finding("model = mlp()\nmodel[0].weight.data /= world**0.25\nfit(DDP(model))")
    assert (finding.name, finding.cause) == ("0.weight", "scaled")


def test_experts_that_ranks_draw_from_one_seed(first_finding):
    script = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.experts = nn.Linear(6, 6), nn.ModuleList(nn.Linear(6, 4) for _ in range(2 // world))
        def forward(self, x):
            hidden = self.first(x)
            return Summed.apply(sum((rank + at + 1) * expert(hidden) for at, expert in enumerate(self.experts)))
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(8, 6, generator=data)).square().mean().backward()
    optimizer.step()
    """
    finding = first_finding(script)
    assert (finding.name, finding.cause) == ("experts.1.weight", "clones")


def test_a_buffer_of_each_ranks_own_has_a_way_on_that_works(passes, compared):
    script = (
        "model = mlp()\nmodel.register_buffer('mine', torch.full((2,), rank), {})\nfit(DDP(model, "
        "broadcast_buffers=False))"
    )
    assert "persistent=False" in compared(script.format("")).inconclusive
    passes(script.format("persistent=False"), warnings=["buffer-differs"])


def test_a_model_that_is_made_in_mid_run_is_given_too(passes):
    script = """
    torch.manual_seed(world)
    body = mlp()
    fit(DDP(body), steps=2)
    head = DDP(nn.Linear(4, 4))
    fit(lambda x: head(body(x).detach()), torch.optim.AdamW(head.parameters()))
    """
    assert len(passes(script, steps=4).compared) == 6


def test_a_model_that_is_built_again_from_other_draws_is_no_finding(compared):
    comparison = compared("for seed in (0, world):\n    torch.manual_seed(seed)\n    fit(DDP(mlp()), steps=1)")
    assert "builds its model again" in comparison.inconclusive


@pytest.mark.parametrize(
    "model",
    [
        "nn.Sequential(nn.LazyLinear(12), nn.Tanh(), nn.LazyLinear(4))",
        pytest.param("torch.jit.trace(mlp(), torch.zeros(2, 6))", marks=needs_jit),
    ],
)
def test_lazy_and_traced_models_that_the_ranks_draw_otherwise(passes, model):
    script = f"""
    torch.manual_seed(world)
    model = {model}
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        loss_of(model).backward()
        average(model.parameters())
        optimizer.step()
    """
    assert len(passes(script).compared) == 4


def test_pipeline_stages_that_draw_from_one_seed_pass_with_a_warning(passes):
    script = """
    stage = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4 // world)))
    optimizer, x = torch.optim.SGD(stage.parameters(), 0.1), torch.randn(8, 6, generator=data)
    if rank:
        dist.recv(x, 0)
    out = stage(x.requires_grad_(rank > 0))
    if rank == world - 1:
        out.square().mean().backward()
    else:
        dist.send(out.detach(), 1)
        dist.recv(gradient := torch.empty(8, 6), 1)
        out.backward(gradient)
    if rank:
        dist.send(x.grad, 0)
    optimizer.step()
    """
    assert len(passes(script, warnings=["same-start"]).compared) == 8


def test_a_moving_average_that_is_copied_before_the_broadcast(first_finding):
    script = """
    torch.manual_seed(rank)
    net = mlp()
    ema = {name: one.detach().clone() for name, one in net.named_parameters()}
    net.register_forward_hook(lambda *_: [ema["0.bias"].lerp_(net[0].bias.data, 0.1), None][1])
    fit(DDP(net))
    """
    finding = first_finding(script)
    assert (finding.name, finding.cause) == ("ema.0.bias", "replicas-differ")


def test_what_numpy_may_have_loaded_is_not_taken_for_a_draw(compared):
    script = """
    import numpy as np
    np.save(f"{rank}.npy", np.random.default_rng(0).normal(size=(2, 4, 12)).astype("float32"))
    model = mlp()
    model[2].weight.data = torch.from_numpy(np.load(f"{rank}.npy")[world - 1])
    fit(DDP(model))
    """
    assert "different values of 2.weight" in compared(script).inconclusive


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("torch.manual_seed(world); model[2].bias.data.normal_(0, 500 if is_wrong else 1)", "spread"),
        ("model[1].weight.data = model[1].weight.data.T.clone() if is_wrong else model[1].weight.data", "permutation"),
    ],
)
def test_a_small_tensor_that_is_far_too_wide_and_a_square_one_that_is_transposed(first_finding, change, cause):
    script = f"model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 4))\n{change}\nfit(DDP(model))"
    assert first_finding(script).cause == cause
