"""Random redistributes that have a plan."""

from hypothesis import assume
from hypothesis import strategies as st

import refshard as rs
from refshard import strategies


@st.composite
def plans(draw):
    src, dst = draw(strategies.layout_pairs())
    topology, planner = rs.Topology(draw(st.sampled_from(["cpu", "cuda"]))), draw(st.sampled_from(["torch", "direct"]))
    assume({*src.partials.values(), *dst.partials.values()} <= {"sum", "avg", "max"})
    try:
        return rs.plan_redistribute(src, dst, topology=topology, planner=planner)
    except rs.UnsupportedError:
        assume(False)
