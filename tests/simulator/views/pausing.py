"""A wrapper that keeps the view after the second optimizer step."""

import contextlib
import itertools

from torch.optim.optimizer import register_optimizer_step_post_hook


@contextlib.contextmanager
def keep_view(link, step):
    steps = itertools.count(1)
    register_optimizer_step_post_hook(lambda *_: link.keep_view(f"step {step}") if next(steps) == step else None)
    yield
