"""Optimizers that are not one plain step of torch's on each parameter."""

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
