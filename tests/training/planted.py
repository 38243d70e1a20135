"""The programs of `programs/`: each right one, and each planted fault with what `compare` must say of it.

The labels are model-labelled, from what each fault does. The tensor is the first that the fault reaches: for a
gradient, the first that the backward pass gives wrongly, and for a parameter the model's first. The cause is `unknown`
where a fault leaves no pattern in any tensor. Then the pass in which it strikes is pinned too, and mostly the module.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from refshard.training import compare_records
from refshard_sim.ranks.script import Job
from refshard_sim.views import Workspace
from refshard_sim.watch import compare_script
from refshard_sim.watch.compare.launching import RunSpec, RunStarter

PROGRAMS = Path(__file__).parent / "programs"


class Program(NamedTuple):
    script: str
    nproc: int
    variants: str = ""
    fault: str | None = None
    name: str = ""
    cause: str = ""
    at: str = ""
    """Where the runs part: a phase, and perhaps a module."""
    kind: str = "gradient"
    step: int = 1
    says: str = ""
    """Words of the first finding's message."""

    def __str__(self):
        return "/".join(filter(None, (self.script, *self.variants.split(), self.fault)))

    def job(self, precision, seed):
        args = [f"--precision={precision}", f"--seed={seed}", *(f"--variant={each}" for each in self.variants.split())]
        args += [f"--fault={self.fault}"] * bool(self.fault)
        return Job(str(PROGRAMS / f"{self.script}.py"), tuple(args), self.nproc)

    def compare(self, precision="float32", seed=0, **options):
        job = self.job(precision, seed)
        return compare_script(job.script, job.args, nproc=job.nproc, **options)

    def compare_records(self, precision="float32", seed=0):
        """As for two jobs of a cluster: neither follows the other, and the noise is assumed."""
        job = self.job(precision, seed)
        with Workspace() as workspace:
            launcher = RunStarter(workspace, timeout=120)
            runs = [launcher.launch(RunSpec("job", one, 4)) for one in (replace(job, nproc=1), job)]
            return compare_records(*(run.record.folder for run in runs))

    def mistakes_in(self, comparison):
        """What the first finding says that is not so."""
        if not comparison.findings:
            return ["it was not found"]
        first = comparison.findings[0].to_json()
        phase, _, module = self.at.partition(" ")
        expected = {"kind": self.kind, "name": self.name, "step": self.step, "cause": self.cause}
        expected |= {key: value for key, value in {"phase": phase, "module": module}.items() if value}
        mistakes = [f"{key} is {first[key]}, not {value}" for key, value in expected.items() if first[key] != value]
        return mistakes if self.says in first["message"] else [*mistakes, f"it does not say {self.says!r}"]


def _of(script, nproc):
    return lambda *fields, **more: Program(script, more.pop("nproc", nproc), *fields, **more)


data, zero, tensor = _of("data_parallel", 2), _of("zero", 2), _of("tensor_parallel", 2)
dtensor, context = _of("dtensor", 2), _of("context_parallel", 2)
pipeline, expert = _of("pipeline", 2), _of("expert_parallel", 2)

RIGHT = [
    data("clipped", nproc=4),
    data("by-hand"),
    zero(nproc=4),
    *(zero(each) for each in ("chunks", "inside", "torch", "fsdp1", "fsdp1-views")),
    tensor("recompute", nproc=4),
    tensor("sequence"),
    tensor("own-draws", nproc=4),
    tensor("own-draws partition-dim sequence"),
    dtensor(nproc=4),
    dtensor("sequence meta", nproc=4),
    dtensor("hybrid", nproc=4),
    context(nproc=4),
    context("dtensor"),
    pipeline("clipped", nproc=4),
    pipeline("own-draws"),
    pipeline("torch", nproc=4),
    expert(nproc=4),
    expert("own-draws", nproc=4),
    expert("dtensor"),
]

UPDATE, START = {"kind": "parameter"}, {"kind": "parameter", "step": 0}
FAULTS = [
    data("", "forward-bypasses-ddp", "head.weight", "averaged"),
    data("clipped", "never-leaves-no-sync", "head.weight", "unreduced"),
    data("", "mean-of-means", "head.weight", "sample-weights", "backward"),
    data("", "learning-rate-by-rank-count", "embed.weight", "settings", says="lr is 0.02", **UPDATE),
    data("", "statistics-by-rank", "running_mean", "averaged", kind="buffer"),
    data("", "one-rank-skips-an-update", "head.bias", "not-updated", step=2, **UPDATE),
    data("by-hand", "sum-for-mean", "head.weight", "factor", says="ranks 0, 1, and also the count of microbatches"),
    data("by-hand", "broadcast-for-all-reduce", "head.weight", "one-rank", says="rank 0 computed alone"),
    data("by-hand", "reduced-only-once", "head.weight", "averaged", step=2),
    data("by-hand", "bucket-read-transposed", "head.weight", "permutation"),
    data("by-hand", "off-by-a-thousandth", "layer.linear1.weight", "scaled", says="1.001"),
    zero("", "update-not-gathered", "0.weight", "not-updated", **UPDATE),
    zero("", "gathered-in-reverse", "0.weight", "unknown", "optimizer", **UPDATE),
    zero("", "clipped-by-own-shard", "5.weight", "scaled", says="clipped"),
    zero("chunks", "tied-weights-untied", "0.weight", "untied"),
    tensor("", "embedding-mask-off-by-one", "head.weight", "unknown", "forward embed"),
    tensor("", "bias-on-every-rank", "head.weight", "offset", "forward blocks.0.out"),
    tensor("", "forward-not-reduced", "head.weight", "summed", "forward", says="output of blocks.0.out"),
    tensor("", "backward-not-reduced", "norm.weight", "summed"),
    tensor("", "backward-reduced-twice", "blocks.1.down.weight", "factor"),
    tensor("", "qkv-cut-in-blocks", "head.weight", "unknown", "forward blocks.0.out"),
    tensor("", "wrong-group", "head.weight", "unknown", "forward blocks.0.out", nproc=4),
    tensor("", "reduced-in-float8", "head.weight", "unknown", "forward blocks.0.out"),
    tensor("", "softmax-by-own-maximum", "head.weight", "unknown", "backward", says="look at the loss"),
    tensor("", "same-shard-everywhere", "embed.weight", "clones", **START),
    tensor("recompute", "recomputed-from-other-input", "blocks.1.qkv.weight", "unknown", "backward blocks.1.qkv"),
    tensor("sequence", "norm-not-reduced", "blocks.0.norm1.weight", "summed", says="over tp", nproc=4),
    tensor("sequence own-draws partition-dim", "scatter-without-reduce", "norm.weight", "unknown", "backward head"),
    dtensor("", "fused-cut-in-blocks", "head.weight", "unknown", "forward down"),
    dtensor("", "partial-taken-as-whole", "head.weight", "summed", "forward", says="output of down"),
    dtensor("", "clip-counts-replicas", "head.weight", "scaled", says="clipped"),
    dtensor("", "divided-by-every-rank", "down.weight", "factor", says="1/2", nproc=4),
    dtensor("", "optimizer-made-before-sharding", "head.weight", "missing"),
    dtensor("hybrid", "seeded-by-rank", "embed.weight", "replicas-differ", nproc=4, **START),
    dtensor("meta hybrid", "shard-never-initialised", "embed.weight", "missing", **START),
    dtensor("sequence", "to-local-without-grad-placements", "gain.weight", "summed"),
    dtensor("sequence", "norm-left-plain", "norm.weight", "summed"),
    context("", "positions-start-at-zero", "head.weight", "data", "data", says="argument positions"),
    context("", "labels-shifted-after-the-split", "head.weight", "data", "data", says="the loss's target"),
    context("", "mask-ignores-the-zigzag", "head.weight", "unknown", "forward out"),
    context("", "loss-not-divided", "head.weight", "factor", says="size of cp"),
    context("", "norm-not-reduced", "norm.weight", "summed", says="over cp", nproc=4),
    context("", "key-gradients-not-reduced", "v.weight", "unknown", "backward v"),
    context("dtensor", "key-gradients-not-reduced", "v.weight", "unknown", "backward v"),
    pipeline("", "tied-gradient-not-summed", "embed.weight", "summed", says="over pp", nproc=4),
    pipeline("", "tied-copy-drawn-anew", "embed.weight", "replicas-differ", **START),
    pipeline("", "stages-overlap", "blocks.3.norm.weight", "missing", **START),
    pipeline("", "gradients-to-other-microbatch", "blocks.1.mix.weight", "permutation", "backward"),
    pipeline("", "microbatches-not-averaged", "blocks.3.mix.weight", "factor", says="count of microbatches"),
    pipeline("clipped", "clipped-by-own-stage", "blocks.3.mix.weight", "scaled", says="clipped"),
    pipeline("torch", "microbatches-not-averaged", "head.weight", "factor", says="count of microbatches"),
    expert("", "router-not-reduced", "router.weight", "averaged"),
    expert("", "balanced-within-each-rank", "router.weight", "unknown", "backward router"),
    expert("", "results-to-other-rank", "head.weight", "unknown", "forward head"),
    expert("", "experts-dealt-in-turn", "head.weight", "unknown", "forward"),
    expert("own-draws", "experts-mixed-up", "experts.3.2.weight", "unknown", "backward experts.3.2"),
    expert("dtensor", "divided-by-copies", "experts.up", "factor", nproc=4),
]
