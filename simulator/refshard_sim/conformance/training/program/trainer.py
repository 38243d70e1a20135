"""One rank's steps under one plan."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import set_rotate_method
from torch.distributed.tensor.parallel import loss_parallel

from refshard.cases.training import Plan, TrainingCase
from refshard_sim.conformance.training.program.modules import LanguageModel, whole
from refshard_sim.conformance.training.program.parallel import parallelize


class Trainer:
    """`make_mesh(shape, names)` gives a `DeviceMesh`. A model that is to load a checkpoint has another `seed`."""

    def __init__(self, case: TrainingCase, plan: Plan, make_mesh: Callable[..., Any], seed: int = 0) -> None:
        self.case, self.plan, self.batch = case, plan, 0
        self.mesh: Any = None
        self.device = torch.device(case.device if plan.is_parallel else "cpu")
        if plan.is_parallel:
            sizes = plan.stages, plan.replicas, plan.shards, plan.tensor
            self.mesh = make_mesh(sizes, ("stage", "replica", "shard", "tensor"))
            self.batch = dist.get_rank() // plan.tensor // plan.context % plan.batches
        if plan.context > 1:
            sizes = plan.stages, plan.batches, plan.context, plan.tensor
            self.context_mesh = make_mesh(sizes, ("stage", "batch", "context", "tensor"))["context"]
        self.models: list[Any] = []
        if plan.stages > 1:
            self.build_pipeline(self.mesh["stage"], seed)
        else:
            self.add_model(LanguageModel(case.net, seed))
        self.optimizers = [self.new_optimizer(model, 0.05 * (1 + seed)) for model in self.models]

    def add_model(self, model: LanguageModel) -> None:
        case = self.case
        self.models.append(parallelize(model.to(self.device, getattr(torch, case.dtype)), case, self.plan, self.mesh))

    def build_pipeline(self, mesh: Any, seed: int) -> None:
        case, plan = self.case, self.plan
        layers, count, self.stages = case.net.layers, len(plan.stage_ranks), []
        for stage, rank in enumerate(plan.stage_ranks):
            if rank == mesh.get_local_rank():
                model = LanguageModel(case.net, seed)
                model.keep_only(layers[stage * len(layers) // count : (stage + 1) * len(layers) // count])
                self.add_model(model)
                options = {"group": mesh.get_group()}
                if plan.declares_shapes:
                    options["input_args"], options["output_args"] = self.examples(model)
                if plan.tensor_style == "dtensor":
                    options["get_mesh"] = lambda names, layout: self.mesh[names]
                self.stages.append(PipelineStage(self.models[-1], stage, count, self.device, **options))
        stages = self.stages if len(self.stages) > 1 else self.stages[0]
        kind = get_schedule_class(plan.schedule)
        self.schedule = kind(stages, plan.microbatches, loss_fn=self.loss, scale_grads=not plan.scales_loss)

    def examples(self, model: LanguageModel) -> tuple[torch.Tensor, torch.Tensor]:
        """Examples of a stage's input and output."""
        case, plan = self.case, self.plan
        shape = case.rows // (plan.batches * plan.accumulation * plan.microbatches), case.length // plan.context
        tokens = torch.zeros(shape, dtype=torch.int64, device=self.device)
        stream, logits = (
            torch.zeros(*shape, width, device=self.device, requires_grad=True)
            for width in (case.net.width, case.net.vocabulary)
        )
        return stream if model.embedding is None else tokens, stream if model.head is None else logits

    def new_optimizer(self, model: Any, rate: float) -> Any:
        case, plan = self.case, self.plan
        # A large eps keeps a gradient that is only rounding from becoming a whole step.
        options = {"momentum": 0.9} if case.optimizer == "SGD" else {"eps": 1e-3}
        options[case.kernel or "foreach"] = bool(case.kernel) and plan.is_parallel
        if case.optimizer == "RMSprop":  # Its first step is ten times its rate.
            rate /= 10
        return getattr(torch.optim, case.optimizer)(model.parameters(), lr=rate, weight_decay=0.1, **options)

    def loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        case, plan = self.case, self.plan
        if case.precision in ("bfloat16", "autocast"):
            logits = logits.float()
        passes = plan.accumulation * plan.microbatches if plan.scales_loss else plan.accumulation
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) / passes

    def samples(self, step: int) -> torch.Tensor:
        """Tokens and their labels, for each of this rank's passes."""
        case, plan, generator = self.case, self.plan, torch.Generator().manual_seed(step)
        drawn = torch.randint(case.net.vocabulary, (2, case.rows, case.length), generator=generator)
        return torch.stack(drawn.chunk(plan.batches, 1)[self.batch].chunk(plan.accumulation, 1))

    def compute_gradients(self, step: int) -> None:
        plan = self.plan
        for at, (tokens, labels) in enumerate(self.samples(step)):
            with self.settings(tokens, labels, at == plan.accumulation - 1) as (tokens, labels):
                if plan.stages > 1:
                    self.run_pipeline(self.schedule.step, tokens, labels)
                else:
                    with self.autocast():
                        logits = self.models[0](tokens)
                    self.loss(logits, labels).backward()

    def run_pipeline(self, run: Callable[..., Any], tokens: torch.Tensor, labels: torch.Tensor) -> None:
        inputs = [tokens] if self.stages[0].is_first else []
        with self.autocast():
            run(*inputs, target=labels if self.stages[-1].is_last else None)

    def autocast(self) -> Any:
        case = self.case
        return torch.autocast(self.device.type, torch.bfloat16, case.precision == "autocast")

    @contextlib.contextmanager
    def settings(self, tokens: torch.Tensor, labels: torch.Tensor, is_last: bool) -> Iterator[list[torch.Tensor]]:
        plan, model = self.plan, self.models[0]
        data = [tokens.to(self.device, copy=True), labels.to(self.device, copy=True)]
        with contextlib.ExitStack() as stack:
            if plan.splits_loss:
                stack.enter_context(loss_parallel())
            if plan.context > 1:
                set_rotate_method(plan.rotation)
                options = {"buffers": data, "buffer_seq_dims": [1, 1], "no_restore_buffers": set(data)}
                stack.enter_context(context_parallel(self.context_mesh, **options))
            if plan.skips == "all-reduce":
                model.set_requires_all_reduce(is_last)
            elif plan.skips and plan.data == "fsdp2":
                model.set_requires_gradient_sync(is_last)
                model.set_reshard_after_backward(is_last or plan.skips == "sync")
            elif plan.skips:
                stack.enter_context(contextlib.nullcontext() if is_last else model.no_sync())
            yield data

    def before_update(self, step: int) -> None:
        case, plan = self.case, self.plan
        if case.clips:
            self.clip(0.1, float(case.clips))
        if plan.evaluates == "before":
            self.evaluate(step)

    def clip(self, most: float, order: float) -> None:
        plan, parameters = self.plan, [parameter for model in self.models for parameter in model.parameters()]
        if plan.data == "fsdp1":
            self.models[0].clip_grad_norm_(most, order)
        elif plan.stages > 1:
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            own = whole(torch.nn.utils.get_total_norm(gradients, order)).to(self.device, torch.float64)
            norms = [torch.empty_like(own) for _ in range(plan.stages)]
            dist.all_gather(norms, own, self.stages[0].group)
            torch.nn.utils.clip_grads_with_norm_(parameters, most, torch.stack(norms).norm(order))
        else:
            torch.nn.utils.clip_grad_norm_(parameters, most, order)

    def update(self) -> None:
        case = self.case
        for optimizer in self.optimizers:
            optimizer.step()
        if case.net.has_buffers:
            for model in self.models:
                for buffer in model.buffers():
                    buffer.mul_(0.9)

    def after_update(self, step: int) -> None:
        case, plan = self.case, self.plan
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none=not case.keeps_gradients)
        if plan.evaluates == "after":
            self.evaluate(step)

    def evaluate(self, step: int) -> None:
        plan, (tokens, labels) = self.plan, self.samples(step)[0]
        with torch.no_grad(), self.settings(tokens, labels, is_last=True) as (tokens, labels):
            if plan.stages > 1:
                self.run_pipeline(self.schedule.eval, tokens, labels)
            else:
                with self.autocast():
                    self.models[0](tokens)
