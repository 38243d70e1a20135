"""The programs of `programs/`: each right one, and each planted fault with what `compare` must say of it.

The labels are model-labelled.
"""

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from refshard.training import compare_records
from refshard_sim.ranks.script import Job
from refshard_sim.views import Workspace
from refshard_sim.watch import compare_script
from refshard_sim.watch.programs import Launcher

PROGRAMS = Path(__file__).parent / "programs"


class Program(NamedTuple):
    script: str
    nproc: int
    variants: str = ""
    fault: str | None = None
    kind: str = "gradient"
    name: str = "*"
    cause: str = "*"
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
            launcher = Launcher(workspace, timeout=120)
            return compare_records(*(launcher.record(each, 3).folder for each in (replace(job, nproc=1), job)))

    def is_named_by(self, finding):
        is_named = fnmatchcase(finding.name or "", self.name) and fnmatchcase(finding.cause, self.cause)
        return is_named and finding.kind == self.kind and self.says in finding.message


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

FAULTS = [
    data("", "forward-bypasses-ddp", cause="averaged"),
    data("clipped", "never-leaves-no-sync", cause="unreduced"),
    data("", "mean-of-means", says="weighs samples unequally"),
    data("", "learning-rate-by-rank-count", "parameter", cause="settings", says="lr is 0.02"),
    data("", "statistics-by-rank", "buffer", "running_mean", "averaged"),
    data("", "one-rank-skips-an-update", "parameter", "head.bias", says="step 2"),
    data("by-hand", "sum-for-mean", cause="factor", says="2 times"),
    data("by-hand", "broadcast-for-all-reduce", cause="one-rank", says="rank 0 computed alone"),
    data("by-hand", "reduced-only-once", cause="averaged", says="step 2"),
    data("by-hand", "bucket-read-transposed", name="head.weight", cause="permutation"),
    data("by-hand", "off-by-a-thousandth", name="layer.linear1.weight", says="1.001 times"),
    zero("", "update-not-gathered", "parameter", cause="not-updated"),
    zero("", "gathered-in-reverse", "parameter"),
    zero("", "clipped-by-own-shard", says="clipped"),
    zero("chunks", "tied-weights-untied", name="0.weight"),
    tensor("", "embedding-mask-off-by-one", says="at the output of embed"),
    tensor("", "bias-on-every-rank", says="a bias is added on every rank"),
    tensor("", "forward-not-reduced", says="output of blocks.0.out"),
    tensor("", "backward-not-reduced", name="norm.*", cause="summed"),
    tensor("", "backward-reduced-twice", name="blocks.1.down.weight", cause="factor"),
    tensor("", "qkv-cut-in-blocks", says="at the input of blocks.0.out"),
    tensor("", "wrong-group", says="at the output of blocks.0.out", nproc=4),
    tensor("", "reduced-in-float8", says="at the output of blocks.0.out"),
    tensor("", "softmax-by-own-maximum", says="look at the loss"),
    tensor("", "same-shard-everywhere", "parameter", cause="missing", says="No rank holds"),
    tensor("recompute", "recomputed-from-other-input", says="gradient of the output of blocks.1.qkv"),
    tensor("sequence", "norm-not-reduced", name="blocks.0.norm1.weight", cause="summed", says="over tp", nproc=4),
    tensor("sequence own-draws partition-dim", "scatter-without-reduce", says="gradient of the input of head"),
    dtensor("", "fused-cut-in-blocks", says="at the input of down"),
    dtensor("", "partial-taken-as-whole", says="output of down"),
    dtensor("", "clip-counts-replicas", cause="scaled", says="clipped"),
    dtensor("", "divided-by-every-rank", name="down.*", cause="factor", says="1/2", nproc=4),
    dtensor("", "optimizer-made-before-sharding", cause="missing"),
    dtensor("hybrid", "seeded-by-rank", "parameter", cause="replicas-differ", nproc=4),
    dtensor("meta hybrid", "shard-never-initialised", "parameter", cause="missing"),
    dtensor("sequence", "to-local-without-grad-placements", name="gain.weight", cause="summed"),
    dtensor("sequence", "norm-left-plain", name="norm.*", cause="summed"),
    context("", "positions-start-at-zero", says="argument positions"),
    context("", "labels-shifted-after-the-split", says="the loss's target"),
    context("", "mask-ignores-the-zigzag", says="at the input of out"),
    context("", "loss-not-divided", cause="factor", says="size of cp"),
    context("", "norm-not-reduced", name="norm.*", cause="summed", says="over cp", nproc=4),
    context("", "key-gradients-not-reduced", name="v.*", says="backward pass"),
    context("dtensor", "key-gradients-not-reduced", name="v.*", says="backward pass"),
    pipeline("", "tied-gradient-not-summed", name="embed.weight", cause="summed", says="over pp", nproc=4),
    pipeline("", "tied-copy-drawn-anew", "parameter", "embed.weight", "replicas-differ"),
    pipeline("", "stages-overlap", says="forward pass"),
    pipeline("", "gradients-to-other-microbatch"),
    pipeline("", "microbatches-not-averaged", cause="factor"),
    pipeline("clipped", "clipped-by-own-stage", says="clipped"),
    pipeline("torch", "microbatches-not-averaged", cause="factor"),
    expert("", "router-not-reduced", name="router.weight", cause="averaged"),
    expert("", "balanced-within-each-rank", name="router.weight"),
    expert("", "results-to-other-rank", says="forward pass"),
    expert("", "experts-dealt-in-turn", says="forward pass"),
    expert("own-draws", "experts-mixed-up", name="experts.*"),
    expert("dtensor", "divided-by-copies", name="experts.*", cause="factor", nproc=4),
]
