"""A PASS needs values that could have shown a fault, in every step. Each NO VERDICT's way on is tried."""

import pytest

from refshard.errors import UnavailableError
from refshard_sim.watch.compare import one_precision
from tests.simulator.watch.releases import needs_average


@pytest.mark.long
def test_twenty_steps_by_default_and_fewer_for_a_large_model(passes, monkeypatch):
    comparison = passes("fit(DDP(mlp()))", steps=None)
    assert comparison.steps == 20 and "goes on after step 20" in comparison.notes[0]
    monkeypatch.setattr(one_precision, "_RECORD_BYTES", 16_000)
    comparison = passes("fit(DDP(mlp()))", steps=None)
    assert 3 <= comparison.steps < 20 and f"{comparison.steps} were asked for" in comparison.notes[0]


def test_a_tensor_with_no_gradient_is_named_and_an_empty_one_is_not(passes):
    script = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused, self.marker = mlp(), nn.Linear(4, 4), nn.Parameter(torch.empty(0))
        def forward(self, x):
            return self.used(x)
    fit(DDP(Net(), find_unused_parameters=True))
    """
    [warning] = passes(script, warnings=["no-gradient"]).warnings
    assert "unused.weight and unused.bias" in warning.message


def test_parameters_that_are_empty_between_steps_are_no_pass(compared):
    script = """
    model = mlp()
    shapes = {parameter: parameter.shape for parameter in model.parameters()}
    shards = {parameter: own(parameter.detach().flatten()).clone().requires_grad_() for parameter in shapes}
    def gather(*_):
        for parameter, shape in shapes.items():
            parameter.data = torch.empty(shape)
            dist.all_gather_into_tensor(parameter.data.view(-1), shards[parameter].detach())
    model.register_forward_pre_hook(gather)
    optimizer = torch.optim.AdamW(shards.values())
    for _ in range(3):
        for parameter in shapes:
            parameter.grad, parameter.data = None, torch.empty(0)
        loss_of(model).backward()
        average(shapes)
        for parameter, shard in shards.items():
            shard.grad = own(parameter.grad.flatten())
        optimizer.step()
    """
    comparison = compared(script)
    assert comparison.exit_status == 2 and "empty" in comparison.uncompared["0.weight"]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("model = mlp()\nfit(lambda x: 0 * model(x), torch.optim.AdamW(model.parameters()))", "every gradient is zero"),
        ("model = DDP(mlp())\nfit(model, torch.optim.SGD(model.parameters(), 0))", "no weight moves"),
        ("with torch.no_grad():\n    mlp()(torch.full((2, 6), torch.nan))", "every output is zero or NaN"),
    ],
)
def test_agreement_that_shows_nothing_is_no_pass(compared, script, words):
    assert words in compared(script).inconclusive


@pytest.mark.parametrize(
    "trouble",
    [
        "fit(lambda x: model(x) * torch.nan, optimizer)",
        "raise OSError('no such folder')",
        "data.manual_seed(rank)\nfit(model, optimizer)",
    ],
)
def test_trouble_in_a_later_step_is_no_pass_and_the_steps_before_it_can_be_judged(compared, passes, trouble):
    script = (
        f"model = DDP(mlp())\noptimizer = torch.optim.SGD(model.parameters(), 0.1)\nfit(model, optimizer, 2)\n{trouble}"
    )
    assert "--steps 2" in compared(script, steps=4, same_data=False).inconclusive
    passes(script, steps=2)


def test_a_crash_after_some_steps_comes_second_to_a_fault_in_them(first_finding):
    crash = first_finding("fit(DDP(mlp()), steps=2)\nassert world == 1", steps=4)
    assert (crash.kind, crash.step) == ("error", 3)
    assert first_finding("fit(mlp(), steps=2)\nassert world == 1", steps=4).cause == "averaged"


@pytest.mark.parametrize(("skipped", "cause"), [(0, "skipped"), (1, "skipped"), (3, "stopped-early")])
def test_a_step_that_one_rank_skips(first_finding, skipped, cause):
    script = f"""
    model = DDP(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(4):
        loss_of(model).backward()
        if not (rank and step == {skipped}):
            optimizer.step()
        optimizer.zero_grad()
    """
    finding = first_finding(script, steps=None)
    assert (finding.kind, finding.cause, finding.step, finding.ranks) == ("steps", cause, skipped + 1, (1,))


def test_what_rank_0_does_to_its_weights_for_an_evaluation_or_the_last_save_is_no_finding(passes):
    script = """
    model = DDP(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    fit(model, optimizer, 2)
    if rank == 0:
        kept = copy.deepcopy(model.module.state_dict())
        model.module[0].weight.data.zero_()
        with torch.no_grad():
            model.module(torch.ones(1, 6))
        model.module.load_state_dict(kept)
    fit(model, optimizer, 2)
    if rank == 0:
        model.module[2].weight.data.zero_()
    """
    assert (passes(script, steps=2).steps, passes(script, steps=None).steps) == (2, 4)


@pytest.mark.parametrize(
    ("count", "words"), [(3, "3 is the count of microbatches"), (2, "0, 1, and also the count of")]
)
def test_a_factor_is_named_as_all_that_it_may_be(first_finding, count, words):
    script = f"""
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range({count}):
        (loss_of(model) / (1 if is_wrong else {count})).backward()
    optimizer.step()
    """
    finding = first_finding(script)
    assert finding.cause == "factor" and words in finding.message


@pytest.mark.parametrize("fault", ["gradient.flip(0)", "gradient / 2", "gradient.relu()"])
def test_a_fault_in_a_pipelines_backward_pass_is_placed_there(first_finding, fault):
    script = f"""
    layers = [nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4)]
    stage = nn.Sequential(*(layers if world == 1 else [layers[:2], layers[2:]][rank]))
    optimizer, x = torch.optim.SGD(stage.parameters(), 0.1), torch.randn(8, 6)
    if world == 1:
        stage(x).square().mean().backward()
    elif rank == 0:
        dist.send((hidden := stage(x)).detach(), 1)
        dist.recv(gradient := torch.empty(8, 6), 1)
        hidden.backward({fault})
    else:
        dist.recv(x, 0)
        stage(x.requires_grad_()).square().mean().backward()
        dist.send(x.grad, 0)
    optimizer.step()
    """
    finding = first_finding(script)
    assert (finding.name, finding.parting.phase) == ("0.weight", "backward")


@needs_average
def test_what_every_rank_does_to_its_shard_for_the_last_save_is_compared(first_finding):
    script = """
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(mlp(), mesh=dist.init_device_mesh("cpu", (world,)))
    fit(model, steps=2)
    shard = model[0].weight.to_local().data
    shard /= shard.norm()
    """
    finding = first_finding(script, steps=None)
    assert (finding.name, finding.step) == ("0.weight", 2)


@pytest.mark.parametrize(
    ("made", "update"),
    [
        ("{name: one.detach().clone() for name, one in named}", "ema[name] = ema[name].lerp(parameter.data, rate)"),
        ("[one.detach().clone() for _, one in named]", "ema[at].lerp_(parameter.data, rate)"),
    ],
)
def test_a_moving_average_that_is_no_module(passes, first_finding, made, update):
    script = f"""
    model = DDP(mlp()) if world > 1 else mlp()
    named, optimizer = list(model.named_parameters()), torch.optim.AdamW(model.parameters(), 1e-2)
    ema, sums, rate = {made}, [torch.zeros_like(one) for _, one in named], 0.2 if is_wrong else 0.1
    for _ in range(3):
        fit(model, optimizer, 1)
        for at, (name, parameter) in enumerate(named):
            {update}
            sums[at] += rank
    """
    assert len(passes(script).compared) == 8
    finding = first_finding(script)
    assert (finding.name, finding.cause) == ("ema.0.weight", "factor") and "all-reduce" not in finding.message


def test_a_count_of_each_ranks_own_is_a_finding_only_if_it_is_saved(passes, first_finding):
    script = """
    model = mlp()
    model.register_buffer("hits", torch.zeros(4), persistent="wrong" in sys.argv)
    model.register_forward_hook(lambda _, __, out: [model.hits.add_(out.detach().sum(0)), None][1])
    fit(DDP(model, broadcast_buffers=False))
    """
    assert "hits" not in passes(script, warnings=["buffer-differs"]).compared
    assert first_finding(script).name == "hits"


def test_gradients_that_travel_in_a_narrower_type_are_held_to_it(passes):
    script = """
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    model = DDP(mlp())
    if world > 1:
        model.register_comm_hook(None, fp16_compress_hook)
    fit(model)
    """
    assert "narrower type" in passes(script, precision="native").notes[0]


def test_a_learning_rate_that_makes_up_for_summed_gradients_is_mentioned(first_finding):
    script = "model = DDP(mlp())\nmodel.module[2].weight.register_hook(lambda gradient: gradient * world)\n"
    finding = first_finding(script + "fit(model, torch.optim.SGD(model.parameters(), 0.1 / world))")
    assert finding.cause == "factor" and "lr is 0.05" in finding.message


def test_weights_that_are_summed_over_the_ranks(first_finding):
    script = "model = DDP(mlp())\nfit(model, steps=1)\ndist.all_reduce(model.module[0].weight.data)\nfit(model)"
    finding = first_finding(script)
    assert (finding.name, finding.cause) == ("0.weight", "factor") and "It is 2 times" in finding.message


def test_a_stage_with_no_optimizer_has_a_way_on_that_works(compared, passes):
    script = """
    frozen, trained = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 4)
    stage = nn.Sequential(*([frozen, trained] if world == 1 else [trained] if rank else [frozen]))
    is_last = rank == world - 1
    optimizer = torch.optim.SGD(stage.parameters(), 0.1) if is_last or "mended" in sys.argv else None
    for x in torch.randn(4, 8, 6, generator=data):
        if rank:
            dist.recv(x, 0)
        stage(x).square().mean().backward() if is_last else dist.send(stage(x), 1)
        if optimizer:
            optimizer.step()
    """
    with pytest.raises(UnavailableError, match="No optimizer steps on rank 0"):
        compared(script, steps=None)
    passes(script, "mended")


def test_a_step_with_more_calls_than_are_recorded_still_ends_at_the_optimizer(first_finding):
    script = """
    from refshard_sim.capture.training import recorder
    recorder.MAX_CALLS = 2
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        loss_of(model).backward()
    optimizer.step()
    """
    assert first_finding(script).cause == "averaged"


def test_noise_of_the_scripts_own_that_begins_in_a_later_step(compared):
    script = """
    import numpy as np
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    fit(model, optimizer, 2)
    fit(lambda x: model(x) + 0.01 * torch.tensor(np.random.default_rng().normal(size=4)).float(), optimizer)
    """
    assert "at step 3 moves" in compared(script, steps=4).inconclusive


@needs_average
def test_a_frozen_shard_awaits_no_gradient_and_a_layer_that_no_optimizer_holds_does(passes):
    script = """
    from torch.distributed.fsdp import fully_shard
    model = mlp()
    model[0].requires_grad_(False)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (world,)))
    fit(model, torch.optim.AdamW(model.parameters()))
    """
    passes(script)
    script = "model = DDP(mlp())\nfit(model, torch.optim.AdamW(model.module[0].parameters()))"
    assert passes(script, warnings=["no-gradient"]).warnings[0].name == "2.weight"


def test_an_optimizer_that_is_stepped_once_for_each_group_takes_one_step(passes, first_finding):
    body = """
    model = DDP(mlp())
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model.module[::2]], 1e-2)
    groups = optimizer.param_groups
    for _ in range(3):
        loss_of(model).backward()
        for group in groups[: 1 if is_wrong else 2] if world > 1 else [None]:
            optimizer.param_groups = [group] if group else groups
            optimizer.step()
        optimizer.param_groups = groups
        optimizer.zero_grad()
    """
    assert passes(body).steps == 2
    assert first_finding(body).name.startswith("2.")


def test_one_draw_of_the_jitter_does_not_condemn_a_scalar_gradient_that_cancels(compared, first_finding):
    body = """
    torch.manual_seed(4)
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.heads = nn.Linear(8, 16), nn.ModuleList(nn.Linear(16, 4) for _ in range(10))
            self.scores = nn.ModuleList(nn.Linear(16, 1) for _ in range(40))  # A softmax ignores their biases.
        def forward(self, x):
            hidden = self.first(x).tanh()
            pooled = sum((score(hidden).softmax(1) * hidden).sum(1) for score in self.scores)
            return sum(head(pooled).square().mean() for head in self.heads)
    net = Pooling()
    net.heads[5].bias.register_hook(lambda gradient: gradient * (1.001 if is_wrong else 1))
    model, optimizer = DDP(net), torch.optim.Adam(net.parameters(), 1e-2)
    model(own(torch.randn(8, 5, 8, generator=data))).backward()
    optimizer.step()
    """
    comparison = compared(body, nproc=4, steps=1)
    assert (comparison.exit_status, comparison.findings) == (0, [])
    assert first_finding(body, nproc=4, steps=1).name == "heads.5.bias"


def test_a_fault_in_a_gradient_that_should_be_all_rounding_is_found(first_finding):
    body = """
    net = mlp()
    if is_wrong:
        net[0].bias.register_hook(lambda gradient: gradient + 0.01 * torch.arange(12).sin())
    net[0].register_forward_hook(lambda _, __, hidden: hidden - hidden.mean(1, keepdim=True))
    model, optimizer = DDP(net), torch.optim.Adam(net.parameters(), 1e-2)
    model(own(torch.randn(8, 5, 6, generator=data))).square().mean().backward()
    optimizer.step()
    """
    finding = first_finding(body, steps=1)
    assert (finding.kind, finding.name) == ("gradient", "0.bias")
