"""Recording what a model's routers choose from, and choosing as the run that this one follows did."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from refshard.training.choices import FEATURES, TokenRoutes
from refshard_sim.bridge.training import is_in_backward, local_of, on_module_call, out_of_sight
from refshard_sim.capture.training.journal import Journal
from refshard_sim.capture.training.nests import tensors_in

aten = torch.ops.aten
CHOOSERS = {aten.topk.default: 2, aten.argmax.default: 1, aten.max.dim: 1, aten.sort.default: 1}
"""The ops by which a router chooses, each with the position of its `dim`."""
_MOST_EXPERTS = 1024
_MOST_ELEMENTS = 2**22
"""The most that is recorded of routers in one step."""


class Choices:
    def __init__(self, journal: Journal) -> None:
        self._journal, following = journal, journal.recording.following
        self._routes = TokenRoutes(following.matching) if following else None
        self._arguments: list[Any] = []
        """The arguments of each module that is running."""
        self._is_training = False
        on_module_call(self._call)

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._arguments:
            self._is_training = torch.is_grad_enabled()
        self._arguments.append((args, kwargs))
        try:
            return original(module, *args, **kwargs)
        finally:
            self._arguments.pop()

    @property
    def is_in_training_call(self) -> bool:
        """Whether the outermost module was called with gradients on. A checkpoint turns them off inside it."""
        return bool(self._arguments) and self._is_training

    def choose(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a choosing op: record its scores, or choose by the followed run's. A recomputation chooses alike."""
        scores, journal = args[0], self._journal
        dim = args[CHOOSERS[op]] if len(args) > CHOOSERS[op] else None if op is aten.argmax.default else -1
        is_router = scores.ndim > 1 and dim in (-1, scores.ndim - 1) and 1 < scores.shape[-1] <= _MOST_EXPERTS
        if not (is_router and self.is_in_training_call and scores.is_floating_point() and scores.numel()):
            return op(*args, **kwargs)
        with journal.guard(), out_of_sight(), torch.no_grad():
            rows, followed = self._rows(scores), None
            if self._routes:
                followed = torch.from_numpy(self._routes.scores_for(journal.number, rows.numpy()))
                followed = followed.view(scores.shape).to(scores.device)
            elif (
                not is_in_backward()
                and sum(one.shape[0] for one in journal.step.choices) * rows.shape[1] < _MOST_ELEMENTS
            ):
                journal.step.choices.append(journal.writer.store(rows.numpy()))
        if followed is None:
            return op(*args, **kwargs)
        chosen = op(followed, *args[1:], **kwargs)
        if isinstance(chosen, torch.Tensor):
            return chosen
        indices = chosen[1]
        return scores.gather(-1, indices.view(*scores.shape[:-1], -1)).view(indices.shape), indices

    def _rows(self, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.detach().flatten(0, -2).to("cpu", torch.promote_types(scores.dtype, torch.float32))
        given = (local_of(tensor) for _, tensor in tensors_in(self._arguments[-1]) if tensor.is_floating_point())
        tokens = (one for one in given if type(one) is torch.Tensor and one.shape[:-1].numel() == len(scores))
        features = next(tokens, scores).reshape(len(scores), -1)[:, :FEATURES].to(scores)
        return torch.cat([F.pad(features, (0, FEATURES - features.shape[1])), scores], dim=1)
