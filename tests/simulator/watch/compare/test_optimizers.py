"""Optimizers that are not one plain step of torch's on each parameter."""

import pytest

from tests.simulator.watch.releases import not_on_torch_2_7

needs_select = not_on_torch_2_7("it has no rule for the select in the backward pass of stack")

SHARED = """
net = mlp()
model = DDP(net)
both, first = torch.optim.AdamW(net.parameters(), 1e-2), torch.optim.SGD(net[0].parameters(), 0.1)
for _ in range(3):
    loss_of(model).backward()
    first.step()
    net[0].weight.grad.mul_(0.4 if is_wrong else 0.5)
    both.step()
    both.zero_grad()
"""
HYBRID = """
class Hybrid(torch.optim.Optimizer):
    def __init__(self, matrices, others):
        super().__init__([{"params": matrices}, {"params": others}], {"lr": 0.1})
        self.inner = torch.optim.Adam(self.param_groups[1:])
    @torch.no_grad()
    def step(self):
        for matrix in self.param_groups[0]["params"]:
            matrix -= 0.1 * matrix.grad.sign()
            self.state[matrix]["step"] = 0
        self.state[matrix]["step"] = 1
        self.inner.step()
net = mlp()
matrices = [net[0].weight, net[2].weight]
if is_wrong:
    net[2].weight.register_hook(lambda gradient: 2 * gradient)
fit(DDP(net), Hybrid(matrices[::-1] if world > 1 else matrices, [net[0].bias, net[2].bias]))
"""
PARTIAL = """
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
mesh = dist.init_device_mesh("cpu", (world,))
net = distribute_module(nn.ModuleList([nn.Linear(8, 16), *(nn.Linear(16, 4) for _ in range(10))]), mesh)
# The terms of a scalar may well add up to zero in one order, and not in another.
net[0].shifts = nn.ParameterList(distribute_tensor(torch.zeros(()), mesh) for _ in range(16))
optimizer = torch.optim.{optimizer}
for _ in range(3):
    hidden = net[0](distribute_tensor(torch.randn(24, 8, generator=data), mesh, [Shard(0)]))
    hidden = hidden + torch.stack(list(net[0].shifts))
    # Taking off the mean makes the terms of the gradients of the first bias and of the shifts cancel.
    hidden = hidden - hidden.sum(0).redistribute(placements=[Replicate()]) / 24
    sum(head(hidden.tanh()).square().sum().full_tensor() for head in net[1:]).backward()
    assert world == 1 or all(one.grad.placements[0].is_partial() for one in net.parameters())
    optimizer.step()
    optimizer.zero_grad()
"""
LONGER_STEP = """Adam(net.parameters(), 1e-2)
start = net[1].weight.detach().clone()
def overshoot(*_):
    net[1].weight.data.lerp_(start, -0.001 if is_wrong else 0.0)
optimizer.register_step_post_hook(overshoot)"""
CANCELS_AT_FIRST = """
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
mesh = dist.init_device_mesh("cpu", (world,))
net = distribute_module(nn.ModuleList([nn.Linear(8, 64), *(nn.Linear(64, 4) for _ in range(3))]), mesh)
bias = net[0].bias
class Tampering(torch.optim.Adam):
    def step(self):
        start = bias.detach().clone()
        super().step()
        if is_wrong and number == 2:
            {fault}
optimizer = Tampering(net.parameters(), 1e-2)
for number in range(3):
    hidden = net[0](distribute_tensor(torch.randn(24, 8, generator=data), mesh, [Shard(0)]))
    if number == 0:
        hidden = hidden - hidden.sum(0).redistribute(placements=[Replicate()]) / 24
    sum(head(hidden.tanh()).square().sum().full_tensor() for head in net[1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    "optimizer",
    [
        "Adam(net.parameters(), 1e-2)",
        "SGD(net.parameters(), 1e-2, momentum=0.9)",
        "RMSprop(net.parameters(), 1e-3, momentum=0.9)",
    ],
)
@needs_select
def test_the_order_in_which_it_sums_a_partial_gradient_is_no_finding(passes, optimizer):
    passes(PARTIAL.format(optimizer=optimizer), nproc=4, steps=3)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [('self.state[bias]["exp_avg"].mul_(1.001)', "optimizer-state"), ("bias.data.lerp_(start, -0.01)", "parameter")],
)
def test_a_partial_gradient_that_cancels_in_one_step_hides_no_later_fault(first_finding, fault, kind):
    finding = first_finding(CANCELS_AT_FIRST.format(fault=fault), nproc=4, steps=3)
    assert (finding.kind, finding.name, finding.step) == (kind, "0.bias", 3)


@needs_select
def test_a_slightly_wrong_step_on_a_partial_gradient_is_still_found(first_finding):
    finding = first_finding(PARTIAL.format(optimizer=LONGER_STEP), nproc=4, steps=1)
    assert (finding.kind, finding.name) == ("parameter", "1.weight")


def test_two_optimizers_step_one_parameter_in_turn(passes, first_finding):
    passes(SHARED, steps=4)
    finding = first_finding(SHARED)
    assert (finding.name, finding.step, finding.cause) == ("0.weight", 2, "scaled")


def test_one_that_hands_on_some_groups_and_counts_steps_in_its_last_tensor_alone(passes, first_finding):
    passes(HYBRID)
    assert first_finding(HYBRID, steps=1).name == "2.weight"


def test_a_gradient_that_overflows_the_state_is_not_blamed_on_the_reference(first_finding):
    body = """
    net = mlp()
    net[0].bias.register_hook(lambda gradient: gradient * (1e30 if is_wrong else 1))
    fit(DDP(net))
    """
    finding = first_finding(body, steps=1)
    assert (finding.kind, finding.name) == ("gradient", "0.bias")


def test_a_frozen_norm_that_trains_on_the_ranks_is_named(first_finding):
    finding = first_finding("fit(DDP(nn.Sequential(mlp(), nn.BatchNorm1d(4).train(is_wrong))))", steps=1)
    assert finding.cause == "settings" and "1 is in training mode" in finding.message
