"""Validating a checkpoint's chunks beside torch, and how planning grows with chunks and keys."""

import functools
import gc
import logging

import numpy as np
import torch
from torch.distributed.checkpoint import default_planner
from torch.distributed.checkpoint import metadata as torch_metadata

from refshard import Layout, Mesh, checkpoint, state_dict
from refshard.layout.specs import TensorProperties
from refshard.reads import ChunkStorageMetadata
from tests.benchmarks.harness import median_time, peak_memory, report, report_growth, report_speedup

TWO_PLANS = [checkpoint.SavePlan([])] * 2


def boxes(cut, count, side):
    """A tall matrix cut into rows, columns or a grid. Torch sweeps the longest dim, so columns are its worst case."""
    mesh, placements = {
        "columns": (Mesh(count), "S(1)"),
        "grid": (Mesh((32, count // 32)), "S(0),S(1)"),
        "rows": (Mesh(count), "S(0)"),
    }[cut]
    layout = Layout((4 * count * side, count * side), mesh, placements)
    return layout.shape, list(zip(layout.offsets.tolist(), layout.local_shapes.tolist()))


def ours(shape, listed):
    chunks = [ChunkStorageMetadata(*box) for box in listed]
    return checkpoint.Metadata({"w": checkpoint.TensorStorageMetadata(TensorProperties(), shape, chunks)})


def theirs(shape, listed):
    chunks = [torch_metadata.ChunkStorageMetadata(*map(torch.Size, box)) for box in listed]
    entry = torch_metadata.TensorStorageMetadata(torch_metadata.TensorProperties(), torch.Size(shape), chunks)
    return torch_metadata.Metadata({"w": entry})


def we_accept(metadata):
    return not checkpoint.validate_global_plan(TWO_PLANS, metadata)


def torch_accepts(metadata):
    return default_planner._validate_global_plan(TWO_PLANS, metadata) in (True, [])


def validation(cut):
    inputs = [boxes(cut, 2048, side) for side in (1, 2, 3)]
    inputs[1][1].pop(1000)
    our_time, our_answers = median_time(we_accept, [ours(*each) for each in inputs])
    torch_time, torch_answers = median_time(torch_accepts, [theirs(*each) for each in inputs])
    assert our_answers == torch_answers == [True, False, True]
    work = f"validate 2,048 chunks, {cut}"
    if cut == "columns":
        report_speedup(work, our_time, torch_time, 100, peak_memory(lambda: we_accept(ours(*inputs[0]))))
    else:
        report(work, f"ours {our_time * 1e3:.2f} ms, torch {torch_time * 1e3:.1f} ms, {torch_time / our_time:.1f}x")


def growth(title, work, make, size):
    measured = []
    for count in (size, 10 * size):
        inputs = [make(count, turn) for turn in (1, 2, 3, 4)]
        measured.append((median_time(work, inputs[:3])[0], peak_memory(functools.partial(work, inputs[3]))))
    report_growth(f"{title}, {size:,} to {10 * size:,}", *measured)


def many_chunks(count, turn):
    return {"w": state_dict.empty(Layout((count * turn, 8), Mesh(count), "S(0)"))}


def many_keys(count, turn):
    layout = Layout((8 * turn, 4), Mesh(4), "S(0)")
    return {f"layer{n}": {"w": state_dict.empty(layout), "b": np.zeros(turn), "step": n} for n in range(count // 3)}


def plan_a_save(state):
    planner = checkpoint.DefaultSavePlanner()
    planner.set_up_planner(state)
    return planner.create_global_plan([planner.create_local_plan(rank) for rank in range(planner.world_size)])


def save_and_load(state):
    return checkpoint.load(state, checkpoint.save(state))


def main():
    logging.disable(logging.WARNING)
    gc.freeze()  # or a full collection would charge the larger runs for walking torch's own objects
    for cut in ("columns", "grid", "rows"):
        validation(cut)
    growth("validate chunks", we_accept, lambda count, turn: ours(*boxes("columns", count, turn)), 2048)
    growth("plan a save, chunks", plan_a_save, many_chunks, 2048)
    growth("save and load, chunks", save_and_load, many_chunks, 512)
    growth("plan a save, keys", plan_a_save, many_keys, 600)
    growth("save and load, keys", save_and_load, many_keys, 150)
    growth("flatten, keys", state_dict.flatten_state_dict, many_keys, 3000)


if __name__ == "__main__":
    main()
