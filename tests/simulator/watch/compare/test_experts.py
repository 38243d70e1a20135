"""Experts that each rank numbers from 0 and draws itself, in code that has no adapter."""

from refshard.training.wording import describe

EXPERTS = """
class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.head = nn.Linear(6, 4), nn.Linear(6, 4)
        torch.manual_seed(10 * world + rank)
        self.numbers = range(4)[rank::world]
        if "stacked" in sys.argv:
            self.experts = nn.Parameter(torch.randn(len(self.numbers), 6, 6))
        else:
            self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in self.numbers)
    def forward(self, x):
        gates = self.router(x).softmax(-1).detach()
        results = (x @ expert if torch.is_tensor(expert) else expert(x) for expert in self.experts)
        return self.head(Summed.apply(sum(gates[:, [at]] * own for at, own in zip(self.numbers, results))))
model = Mixture()
model.router.requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.randn(2, 8, 6, generator=data):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_listed_experts_that_are_dealt_out_in_turn_get_no_verdict(compared):
    comparison = compared(EXPERTS, steps=1)
    assert "in the order of the ranks" in (comparison.inconclusive or ""), "\n".join(describe(comparison))


def test_a_stack_of_them_passes_once_its_layout_is_guessed(passes):
    passes(EXPERTS, "stacked", steps=1)


def test_hints_say_which_expert_is_which(passes):
    places = [(rank, at) for rank in range(2) for at in range(2)]
    rules = [{"name": f"experts.{at}", "to": f"experts.{2 * at + rank}", "ranks": [rank]} for rank, at in places]
    passes(EXPERTS, hints={"rename": rules}, steps=1)
