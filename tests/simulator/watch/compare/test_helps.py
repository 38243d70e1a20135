"""Whatever makes two runs comparable could hide a fault. For each such help, one is planted here.

Giving the reference the ranks' start is in test_start.py, and feeding it their samples in test_data.py.
"""

import pytest

FOLLOWED = """
model = DDP(nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 4)))
optimizer = torch.optim.AdamW(model.parameters(), 1e-8)
fit(model, optimizer, 1)
if is_wrong:
    for state in optimizer.state.values():
        {}
fit(model, optimizer)
"""


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ("optimizer.param_groups[0]['betas'] = 0.9, 0.9999", "parameter", "settings"),
        ("state['exp_avg_sq'] *= 1.01", "optimizer-state", "optimizer-state"),
        ("state['step'] += 1", "optimizer-state", "optimizer-state"),
    ],
)
def test_following_the_weights_hides_no_fault_in_an_update_too_small_to_see(first_finding, fault, kind, cause):
    finding = first_finding(FOLLOWED.format(fault))
    assert (finding.kind, finding.cause) == (kind, cause)


def test_following_the_weights_hides_no_update_that_is_lost_on_every_rank(passes, first_finding):
    script = """
    model = DDP(nn.Sequential(nn.Linear(6, 256, bias=False), nn.Linear(256, 4, bias=False)).bfloat16())
    masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(masters, 2e-4)
    for _ in range(3):
        loss_of(lambda x: model(x.bfloat16()).float()).backward()
        for master, parameter in zip(masters, model.parameters()):
            master.grad, parameter.grad = parameter.grad.float(), None
        optimizer.step()
        for master, parameter in zip([] if is_wrong else masters, model.parameters()):
            parameter.data.copy_(master)
    """
    passes(script)
    finding = first_finding(script)
    assert (finding.kind, finding.cause, finding.ranks) == ("parameter", "not-updated", (0, 1))


def test_replicas_must_be_equal_to_the_last_bit(first_finding):
    script = """
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    bias = model.module[0].bias.data
    optimizer.register_step_post_hook(lambda *_: rank and bias[:1].copy_(bias[:1].nextafter(torch.ones(1))))
    fit(model, optimizer)
    """
    finding = first_finding(script)
    assert (finding.name, finding.cause, finding.step) == ("0.bias", "replicas-differ", 1)


def test_following_the_gradients_does_not_make_none_of_zero(passes, first_finding):
    script = """
    model = nn.ModuleDict({"used": mlp(), "unused": nn.Linear(4, 4)})
    optimizer = (torch.optim.AdamW if "wrong" in sys.argv else torch.optim.SGD)(model.parameters(), 1e-6)
    for _ in range(3):
        loss_of(model.used).backward()
        for parameter in model.unused.parameters() if world > 1 else ():
            parameter.grad = torch.zeros_like(parameter)
        average(model.used.parameters())
        optimizer.step()
    """
    passes(script, warnings=["no-gradient", "none-or-zero"])
    finding = first_finding(script)
    assert (finding.name, finding.cause) == ("unused.weight", "none-or-zero")


REDUCING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.gain = mlp(), nn.Parameter(torch.ones(1))
    def forward(self, x):
        return self.layers(x) * self.gain
class Reducing(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if not (is_wrong and parameter is model.gain):
                average([parameter])
            parameter -= parameter.grad * (0 if "still" in sys.argv and parameter is model.gain else 0.1)
model = Net()
fit(model, Reducing(model.parameters(), {}))
"""


def test_each_tensor_must_show_for_itself_that_the_optimizer_reduces_it(passes, first_finding, compared):
    assert "gain" in passes(REDUCING).notes[0]
    finding = first_finding(REDUCING)
    assert (finding.name, finding.cause) == ("gain", "averaged")
    still = compared(REDUCING, "wrong", "still")
    assert (still.exit_status, list(still.uncompared)) == (2, ["gain"])


def test_reading_weights_late_hides_no_forward_pass_that_uses_them_before_they_come(passes, first_finding):
    script = """
    model, arriving = mlp(), {}
    shards = [own(parameter.detach().flatten()).clone().requires_grad_() for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(shards, 1e-2)
    def wait(layer, *_):
        for parameter in (one for one in layer.parameters() if one in arriving):
            work, whole = arriving.pop(parameter)
            work.wait()
            parameter.data.copy_(whole.view_as(parameter))
    (model[0].register_forward_hook if is_wrong else model[0].register_forward_pre_hook)(wait)
    model[2].register_forward_pre_hook(wait)
    for _ in range(3):
        loss_of(model).backward()
        average(model.parameters())
        for shard, parameter in zip(shards, model.parameters()):
            shard.grad, parameter.grad = own(parameter.grad.flatten()), None
        optimizer.step()
        for shard, parameter in zip(shards, model.parameters()):
            whole = torch.empty(parameter.numel())
            arriving[parameter] = dist.all_gather_into_tensor(whole, shard.detach(), async_op=True), whole
    """
    assert (passes(script, steps=1).steps, passes(script, steps=None).steps) == (1, 3)
    finding = first_finding(script)
    assert (finding.step, finding.parting.phase, finding.parting.module) == (2, "forward", "0")


SCALED = """
model = mlp()
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused="fused" in sys.argv), torch.amp.GradScaler("cpu")
for step in range(99):
    with torch.autocast("cpu", torch.float16):
        loss = loss_of(model, 20)
    scaler.scale(loss).backward()
    average(model.parameters())
    if is_wrong and rank and step == 6:
        model[0].bias.grad[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("style", ["plain", "fused"])
def test_skipping_with_the_ranks_hides_no_rank_that_skips_alone(passes, first_finding, style):
    assert "A gradient scaler skipped" in passes(SCALED, style, precision="native").notes[0]
    finding = first_finding(SCALED, style, steps=5, precision="native")
    assert (finding.kind, finding.cause, finding.step, finding.ranks) == ("steps", "skipped", 7, (1,))


def test_skipping_with_the_ranks_hides_no_nan_that_only_they_have(first_finding):
    finding = first_finding(SCALED.replace("is_wrong and rank and step == 6", "is_wrong"))
    assert finding.cause == "not-finite"


DROPOUT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 12, bias=False), nn.Linear(12, 4, bias=False)
        self.dropout, self.head = nn.Dropout(0.3), nn.Linear(4, 4)
        self.up.weight.data, self.down.weight.data = own(self.up.weight.data), own(self.down.weight.data, 1).clone()
    def forward(self, x):
        return self.head(self.dropout(Summed.apply(self.down(self.up(x).tanh()))))
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(rank if is_wrong and "masks" in sys.argv else 0)
for step in range(3):
    model.train(not (is_wrong and "mode" in sys.argv and step == 1))
    model(torch.randn(8, 6, generator=data)).square().mean().backward()
    optimizer.step()
"""


def test_turning_dropout_off_hides_neither_the_wrong_masks_nor_the_wrong_mode(passes, first_finding):
    passes(DROPOUT)
    masks, mode = first_finding(DROPOUT, "masks"), first_finding(DROPOUT, "mode")
    assert (masks.name, masks.cause) == ("head.weight", "replicas-differ") and "dropout on" in masks.message
    assert (mode.kind, mode.name, mode.step) == ("dropout", "dropout", 2)


def test_tipping_ties_hides_no_small_fault_that_has_no_pattern(first_finding):
    script = """
    model = DDP(nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 4)))
    model.module[0].weight.register_hook(lambda gradient: gradient + is_wrong * gradient.flip(0) / 1000)
    fit(model)
    """
    finding = first_finding(script)
    assert (finding.name, finding.cause) == ("0.weight", "unknown")


def test_guessing_at_fused_layouts_hides_no_wrong_forward_pass(passes, compared):
    script = """
    torch.manual_seed(10 + rank)
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_up, self.down = nn.Linear(6, 24 // world, bias=False), nn.Linear(12 // world, 4, bias=False)
            nn.init.normal_(self.down.weight, std=0.3)
        def forward(self, x):
            gate, up = self.gate_up(x).chunk(2, -1)
            return Summed.apply(self.down(F.silu(gate) * (up.flip(-1) if is_wrong else up)))
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randn(3, 8, 6, generator=data):
        model(batch).square().mean().backward()
        optimizer.step()
    """
    assert "as 2 fused" in passes(script).notes[-1]
    assert "--hints" in compared(script, "wrong").inconclusive
    assert compared(script, "wrong", hints={"tensors": {"*": {"stride": 2}}}).exit_status == 1


def test_holding_the_ranks_to_their_narrower_type_hides_no_fault_above_it(passes, first_finding):
    script = """
    model = DDP(mlp())
    def forward(x):
        with torch.autocast("cpu", torch.float16, enabled=world > 1):
            return model(x).float()
    model.module[2].weight.register_hook(lambda gradient: gradient * (1.03 if is_wrong else 1))
    fit(forward, torch.optim.SGD(model.parameters(), 0.1))
    """
    assert "narrower type" in passes(script, precision="native").notes[0]
    assert first_finding(script, precision="native").name == "2.weight"


def test_leaving_out_idle_copies_hides_no_average_that_rank_0_neglects(passes, first_finding):
    script = """
    model = DDP(mlp())
    ema, optimizer = copy.deepcopy(model.module), torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(2):
        fit(model, optimizer, 2)
        for mean, parameter in zip(ema.parameters() if rank == is_wrong else (), model.parameters()):
            mean.data.lerp_(parameter.data, 0.1)
    """
    assert "ema.0.weight" in passes(script, steps=4).compared
    finding = first_finding(script, steps=4)
    assert (finding.name, finding.step, finding.ranks) == ("ema.0.weight", 2, (0,))


def test_seeding_each_rank_hides_no_script_that_forgets_to_seed(first_finding):
    script = "import random\ntorch.manual_seed(random.getrandbits(32))\nfit(mlp())"
    assert first_finding(script).cause == "replicas-differ"
