"""Saves and loads are held against the files, and a defect of torch's is named."""

import pytest
import torch

SETUP = """
        import shutil, torch.distributed.checkpoint as dcp
        folder = __file__ + ".ckpt"
"""
FSDP_OVER_TP = f"""{SETUP}
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        grid = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
        model = fully_shard(parallelize_module(torch.nn.Linear(2, 7), grid["tp"], ColwiseParallel()), mesh=grid["dp"])
"""
on_torch_2_13 = pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the defect is that of torch 2.13")


def known(finding):
    return [defect.id for defect in finding.known]


def test_right_saves_and_loads_are_counted_though_the_files_go_at_once(watch):
    report = watch(f"""{SETUP}
        def state(placement, dtype):
            rows = spread(torch.randn(3, 5).to(dtype), placement)
            step = spread(torch.tensor(3), Replicate())
            return {{"model": {{"rows": rows, "step": step}}, "own": torch.ones(1) * rank}}
        dcp.async_save(state(Shard(0), torch.float32), checkpoint_id=folder).result()
        dcp.load(state(Shard(1), torch.bfloat16), checkpoint_id=folder)
        if rank == 3:
            shutil.rmtree(folder)
        class OwnPlanner(dcp.DefaultSavePlanner): ...
        dcp.save(state(Shard(0), torch.float32), checkpoint_id=folder + "2", planner=OwnPlanner())
    """)
    assert (report.checked["save"], report.checked["load"]) == (2, 3)
    missed = {
        reason[:16]: (count, at[0]) for (kind, reason, at), count in report.unchecked_lines.items() if kind == "save"
    }
    assert missed.keys() == {"a plain tensor t", "a custom planner"} and missed["a plain tensor t"][1].endswith(
        "script.py"
    )


@on_torch_2_13
def test_a_save_that_leaves_a_damaged_checkpoint(watch):
    body = f"{FSDP_OVER_TP}        dcp.save(model.state_dict(), checkpoint_id=folder)  # <- wrong-save"
    (finding,) = watch(body, nproc=6).findings
    assert known(finding) == ["dcp-shard-order"] and "weight is wrongly saved" in finding.message


@on_torch_2_13
@pytest.mark.parametrize(
    ("last_line", "defect"),
    [
        ("dcp.load({'w': strided}, checkpoint_id=folder)  # <- wrong-load", "dcp-load-strided"),
        ("dcp.save({'w': strided}, checkpoint_id=folder)  # <- error", "dcp-save-strided"),
    ],
)
def test_a_strided_shard_is_taken_for_one_box(watch, last_line, defect):
    body = f"""{SETUP}
        dcp.save({{"w": torch.arange(3.0)}}, checkpoint_id=folder)
        strided = spread(torch.zeros(3), _StridedShard(0, split_factor=2))
        {last_line}
    """
    assert known(watch(body, nproc=2).findings[0]) == [defect]


@pytest.mark.parametrize(
    "mistake",
    [
        "x.to_local().add_(rank)",
        "dcp.DefaultSavePlanner.transform_object = lambda self, item, tensor: tensor * 0",
    ],
)
def test_a_save_that_keeps_other_values(watch, mistake):
    body = f"""{SETUP}
        x = spread(torch.ones(3), Replicate())
        {mistake}
        dcp.save({{"x": x}}, checkpoint_id=folder)  # <- wrong-save
    """
    (finding,) = watch(body, nproc=2).findings
    assert "where the checkpoint has" in finding.message and not finding.known


def test_a_checkpoint_that_changes_while_it_is_read_is_not_checked(watch):
    report = watch(f"""{SETUP}
        import glob, os
        from refshard_sim.capture import checkpoints
        def open_then_rewrite(path, open_checkpoint=checkpoints.open_checkpoint):
            opened = open_checkpoint(path)
            for file in glob.glob(folder + "/*.distcp"):
                os.utime(file, ns=(rank, rank + 1))
            return opened
        checkpoints.open_checkpoint = open_then_rewrite
        dcp.save({{"rows": spread(torch.randn(8, 5), Shard(0))}}, checkpoint_id=folder)
    """)
    assert not report.findings
    assert any("changed while it was read" in reason for _, reason, _ in report.unchecked_lines)
