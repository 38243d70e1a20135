"""A redistribute as data: its steps, and all that derives from them."""

from dataclasses import dataclass, field
from functools import cached_property

from refshard.defects import Defect, RedistributeCase, matching
from refshard.drawable import Drawable
from refshard.dtypes import DType, IntArray
from refshard.errors import InputError, UnsupportedError
from refshard.layout.layout import Layout
from refshard.layout.mesh import read_only
from refshard.layout.overlap import check_same_shape
from refshard.layout.pasted import FLOAT32, agreed_dtype, without_dtype
from refshard.redistribute import traffic
from refshard.redistribute.direct import direct_steps
from refshard.redistribute.refusals import backend_limit
from refshard.redistribute.steps import Collective, Step
from refshard.redistribute.topology import CPU, Topology, agreed_topology
from refshard.redistribute.torch_plan import TorchPlan, plan_like_torch
from refshard.releases import DEFAULT_RELEASE, Release, get_release
from refshard.text import quoted, suggestion

PLANNERS = ("torch", "graph", "direct")


@dataclass(frozen=True, repr=False)
class RedistributePlan(Drawable):
    """The steps from `src` to `dst`. Byte counts are arrays indexed by global rank."""

    src: Layout
    dst: Layout
    dtype: DType
    topology: Topology
    planner: str
    release: Release
    steps: tuple[Step, ...]
    _torch_plan: TorchPlan | None = field(compare=False)

    @property
    def algorithm(self) -> str:
        """`greedy` or `graph`, whichever torch picks; or `direct`."""
        return "direct" if self._torch_plan is None else "graph" if self._torch_plan.searched else "greedy"

    @property
    def follows_torch(self) -> bool:
        """Whether these are torch's steps. They are not where torch's would be wrong, or in a direct plan."""
        ours = any(step.first_rank_keeps for step in self.steps)
        return self._torch_plan is not None and not self._torch_plan.flaws and not ours

    @cached_property
    def defects(self) -> tuple[Defect, ...]:
        """The ledger entries that make real torch wrong here."""
        if self._torch_plan is None:
            return ()
        return matching(
            self._torch_plan.diagnose(RedistributeCase(self.src, self.dst, self.dtype.name, self.topology.device_type)),
            self.release,
        )

    @property
    def backend_limit(self) -> str | None:
        """Why torch's backend for this device would refuse the dtype, if it would. The model moves every dtype."""
        attempted = () if self._torch_plan is None else self._torch_plan.attempted
        return backend_limit(attempted, self.topology.backend, self.release)

    @property
    def predicted_time(self) -> float | None:
        """Our estimate in microseconds, from the real traffic, where the topology has timings."""
        return None if self.topology.timings is None else self.topology.timings.predict(self.steps)

    @cached_property
    def _traffic(self) -> traffic.Traffic:
        world_size = max(self.src.mesh.world_size, self.dst.mesh.world_size)
        return traffic.Traffic(*map(read_only, traffic.total_traffic(self.steps, world_size)))

    @property
    def bytes_sent(self) -> IntArray:
        return self._traffic.sent

    @property
    def bytes_received(self) -> IntArray:
        return self._traffic.received

    @property
    def padding_bytes(self) -> IntArray:
        """The part of `bytes_received` that is padding."""
        return self._traffic.padding

    @property
    def peak_buffer(self) -> IntArray:
        """The most bytes in one collective's input and output buffers."""
        return self._traffic.peak_buffer

    @cached_property
    def lower_bound(self) -> IntArray:
        """The bytes that each rank needs and lacks. No plan receives less. A zero-filled term needs nothing."""
        # A division can make int64 into float32 before it is sent.
        sent = [step.dtype for step in self.steps if step.collective is not Collective.NONE]
        lacked = traffic.lower_bound(self.src, self.dst, min([self.dtype, *sent], key=lambda dtype: dtype.itemsize))
        return read_only(lacked * (not any(step.zero_fills for step in self.steps)))

    def __str__(self) -> str:
        return "\n".join(map(str, self.steps)) or f"{self.src} -> {self.dst}: nothing to do"

    def __repr__(self) -> str:
        actions = ", ".join(step.action for step in self.steps)
        return f"<RedistributePlan {self.src} to {self.dst}: {actions or 'no steps'}>"


def plan_redistribute(
    src: Layout,
    dst: Layout,
    *,
    dtype: object = FLOAT32,
    topology: Topology = CPU,
    planner: str = "torch",
    torch: str = DEFAULT_RELEASE,
) -> RedistributePlan:
    """Plan from shapes alone.

    `planner="torch"` chooses between greedy and graph search as torch does; `"graph"` always searches, like
    `use_min_cost_redistribution_plan()`; `"direct"` is ours, reaches the lower bound, and can change meshes.

    >>> from refshard import Mesh
    >>> mesh = Mesh((2, 2), names=("dp", "tp"))
    >>> print(plan_redistribute(Layout((6,), mesh, "S(0),S(0)"), Layout((6,), mesh, "R,S(0)")))
    S(0),S(0) -> S(0),R: all_gather on tp
    S(0),R -> R,R: all_gather on dp
    R,R -> R,S(0): slice on tp
    """
    check_same_shape(src, dst)
    dtype, release = agreed_dtype(dtype, src, dst), get_release(torch)
    check_planner(planner)
    src, dst, topology = without_dtype(src), without_dtype(dst), agreed_topology(topology, src.mesh, dst.mesh)
    src.pending_reduction()
    dst.pending_reduction()
    if planner == "direct":
        steps = direct_steps(src, dst, dtype, topology.device_type, release)
        return RedistributePlan(src, dst, dtype, topology, planner, release, steps, None)
    _check_torch_has_layouts(src, dst)
    planned = plan_like_torch(src, dst, dtype, topology, release, always_search=planner == "graph")
    if planned.refusal:
        raise planned.refusal
    return RedistributePlan(src, dst, dtype, topology, planner, release, planned.steps, planned)


def check_planner(planner: str) -> None:
    if planner not in PLANNERS:
        raise InputError(f"{quoted(planner)} is not a planner. {suggestion(str(planner), PLANNERS)}")


def _check_torch_has_layouts(src: Layout, dst: Layout) -> None:
    if src.mesh != dst.mesh:
        raise UnsupportedError(
            f"torch cannot redistribute from {src.mesh!r} to {dst.mesh!r}. Use one mesh, or the direct planner."
        )
    for layout in (src, dst):
        if layout.is_strided and not layout.has_default_order:
            raise UnsupportedError(
                f"{layout} has both a strided shard and a shard order, which torch cannot express. "
                "Drop one of them, or use the direct planner."
            )
