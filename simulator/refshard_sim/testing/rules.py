"""`check_rule` for torch functions, and for the rules that the installed torch has on record."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from refshard.arrays import DistArray
from refshard.dtypes import Array
from refshard.errors import InputError, UnsupportedError
from refshard.layout import Mesh
from refshard.layout.layout import PlacementsLike
from refshard.numerics.operand import Operand
from refshard.numerics.reference import Computation, Reference
from refshard.rulecheck import Counterexample
from refshard.rulecheck.check import find_counterexample
from refshard.rulecheck.functions import Function, RuleBroken, ShardedResult
from refshard.rulecheck.rules import read_rule
from refshard.rulecheck.search import Search
from refshard.rulecheck.trials import ShapeLike
from refshard_sim.bridge import functions
from refshard_sim.bridge.custom_ops import OpLog, Registration, users_rules
from refshard_sim.bridge.op_calls import REFUSALS
from refshard_sim.ranks import Outcome, Pool, shared_pool
from refshard_sim.ranks.outcome import describe_failures

_MESHES = (Mesh(2), Mesh(4), Mesh((2, 2)))


class _TorchFunction(Function):
    """On sharded inputs it runs on Gloo ranks, which are given the custom ops and rules that it needs."""

    has_own_backward = True

    def __init__(self, function: Callable[..., Any], cleanup: contextlib.ExitStack) -> None:
        super().__init__(function)
        self._cleanup = cleanup
        self._own_pools: dict[int, Pool] = {}
        self._last_call: tuple[Pool, list[Registration], list[Array], Sequence[Array] | None] | None = None

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        return functions.run_whole(self.function, arrays)

    def differentiate(self, arrays: Sequence[Array], grad_outputs: Sequence[Array]) -> list[Array | None]:
        return functions.run_whole(self.function, arrays, grad_outputs)

    def run_sharded(self, inputs: Sequence[DistArray]) -> list[ShardedResult]:
        return [result for result in self._on_ranks(inputs, None) if result is not None]

    def differentiate_sharded(
        self, inputs: Sequence[DistArray], grad_outputs: Sequence[Array]
    ) -> list[ShardedResult | None]:
        return self._on_ranks(inputs, grad_outputs)

    def _pool(self, world_size: int, rules: list[Registration]) -> Pool:
        """The ranks to use: a pool of our own if there are user's rules, which would stay on shared ranks."""
        if rules and world_size not in self._own_pools:
            self._own_pools[world_size] = self._cleanup.enter_context(Pool(world_size))
        return self._own_pools.get(world_size) or shared_pool(world_size)

    def _on_ranks(
        self, inputs: Sequence[DistArray], grad_outputs: Sequence[Array] | None
    ) -> list[ShardedResult | None]:
        mesh, wholes = inputs[0].mesh, [operand.full() for operand in inputs]
        with OpLog() as log:
            functions.run_whole(self.function, wholes, grad_outputs)
        rules = users_rules(log.ops)
        pool = self._pool(mesh.world_size, rules)
        self._last_call = pool, rules, wholes, grad_outputs
        sharded = [({rank: operand.local(rank) for rank in mesh.members}, operand.layout) for operand in inputs]
        outcome = pool.run(functions.run_sharded, self.function, rules, sharded, grad_outputs)
        refusals = [failure.message for failure in outcome.failures if re.search(REFUSALS, failure.message)]
        if len(refusals) == mesh.world_size:
            raise UnsupportedError(f"torch refuses: {refusals[0]}")
        if not outcome.ok:
            raise RuleBroken(("" if grad_outputs is None else "in the backward pass, ") + _first_failure(outcome))
        by_position = zip(*(outcome.values[rank] for rank in mesh.members))
        return [
            parts[0] and ShardedResult({rank: shard for rank, (shard, _) in zip(mesh.members, parts)}, parts[0][1])
            for parts in by_position
        ]

    def check_set_up(self) -> None:
        """Refuse to blame a rule if the ranks cannot repeat the last call on whole tensors either."""
        if self._last_call is None:
            return
        pool, rules, wholes, grad_outputs = self._last_call
        outcome = pool.run(_repeat, self.function, rules, wholes, grad_outputs)
        if not outcome.ok:
            raise InputError(
                f"the ranks cannot run the function even on whole tensors, so its rule was not checked: "
                f"{_first_failure(outcome)}\nDefine the ops that it uses with torch.library.custom_op, or at the top "
                "level of the module that defines the function."
            )
        computation = Computation(lambda arrays: functions.run_whole(self.function, arrays, grad_outputs))
        here = Reference(computation, [Operand([whole]) for whole in wholes])
        for position, there in enumerate(outcome.values[0]):
            alike = there is None or there.shape == here.outputs[position].shape
            if not alike or (there is not None and here.wrong_elements(position, Operand([there])) is not None):
                raise InputError(
                    "the function gives other results on a rank than here, even on whole tensors, so its rule was not "
                    "checked. It must depend on no state that only this process has."
                )


def _repeat(function: Callable[..., Any], rules: list[Registration], *arguments: Any) -> list[Any]:
    """Run the function on whole tensors. `rules` is passed only so that the ops and modules which it needs come too."""
    return functions.run_whole(function, *arguments)


def _first_failure(outcome: Outcome) -> str:
    return describe_failures(outcome.failures).partition("\n")[0]


def check_rule(
    function: Callable[..., Any],
    inputs: str | Sequence[PlacementsLike] | None = None,
    outputs: Sequence[PlacementsLike] | PlacementsLike | None = None,
    *,
    shapes: Sequence[ShapeLike] | None = None,
    dtypes: Any = "float64",
    meshes: Sequence[Mesh] | None = None,
    when: Callable[..., bool] | None = None,
    max_cases: int = 200,
    seed: int = 0,
    gradients: bool | None = None,
    grad_placements: Sequence[PlacementsLike] | PlacementsLike | None = None,
) -> Counterexample | None:
    """`refshard.check_rule` for a function of torch tensors. Its gradients are those of torch's autograd.

    With no rule, `function` runs on real DTensors on Gloo ranks, in every kind of placement, which checks the rules
    that are registered for the ops of its forward and backward.
    """
    rule = None if inputs is None else read_rule(inputs, outputs)
    with contextlib.ExitStack() as cleanup:
        checked = _TorchFunction(function, cleanup)
        search = Search(checked, rule, shapes, dtypes, meshes or (None if rule else _MESHES), when, max_cases, seed)
        if found := find_counterexample(search, gradients, grad_placements):
            checked.check_set_up()
        return found
