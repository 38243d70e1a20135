"""Expanding a matmul's strategies, with costs, on a 3-D mesh: ours beside torch's, on the fake process group."""

import math

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import refshard as rs
from refshard import ops
from refshard.layout.notation import parse_placements
from refshard_sim.bridge.dtensors import spec_of
from refshard_sim.bridge.op_strategies import as_strategy, describe_strategy, schema_of, torch_rows
from refshard_sim.bridge.private import private
from tests.benchmarks.harness import median_time, report_speedup

MESH = rs.Mesh((2, 4, 8))
INPUTS = ("S(0),S(1),S(0)", "R,S(0),S(1)")
SHARDING = ["R,R,R", "P(sum),S(1),S(0)", "S(0),S(0),R", "S(1),R,S(1)"]
LINEAR = ["P(sum),P(sum),R", "P(sum),R,P(sum)", "P(avg),P(avg),R", "P(avg),R,P(avg)"]


def main():
    dist.init_process_group("fake", rank=0, world_size=MESH.size, store=FakeStore())
    mesh = init_device_mesh("cpu", MESH.shape)
    expand = private("tensor._ops.utils:expand_to_full_mesh_op_strategy")
    # Each round has shapes of its own, so torch's plan cache is cold. Ours has no cache.
    sides = iter(range(1024, 2**20, 64))
    for label, listed in (("mm as torch lists it", SHARDING + LINEAR), ("its sharding rows alone", SHARDING)):
        rows = [parse_placements(row)[0] for row in listed]
        their_rows = torch_rows(rows)
        rounds = [[rs.Layout((side, side), MESH, each) for each in INPUTS] for _, side in zip(range(15), sides)]
        schemas = [schema_of([as_strategy(spec_of(each, "float32", mesh, True)) for each in pair]) for pair in rounds]
        ours, found = median_time(
            lambda pair, rows=rows: ops.expand_to_full_mesh_op_strategy(MESH, ops.OpSchema("mm", pair), rows), rounds
        )
        peer, wanted = median_time(lambda schema, rows=their_rows: expand(mesh, schema, rows), schemas)
        for mine, theirs in zip(found, wanted):
            for one, other in zip(mine.strategies, map(describe_strategy, theirs.strategies), strict=True):
                assert ([str(one.output_spec)], list(map(str, one.input_specs))) == other[:2]
                assert math.isclose(one.cost, sum(other[2]))
        report_speedup(f"expand on {MESH}, {label} ({len(found[0].strategies)})", ours, peer, 5)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
