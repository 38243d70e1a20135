"""What can be checked of the CUDA paths without a GPU."""

import os
from unittest import mock

import pytest
from hypothesis import Phase, find, settings
from hypothesis.errors import NoSuchExample

import refshard_sim.conformance.runner
import refshard_sim.conformance.worlds
from refshard.cases.layouts import LayoutCase
from refshard.cases.ops import OpCase
from refshard.layout import Layout, Mesh
from refshard.redistribute import Collective, Topology, plan_redistribute
from refshard.redistribute.traffic import buffer_shapes
from refshard_sim.conformance.area import run_case
from refshard_sim.conformance.areas import default_areas, get_area, layout, offload, ops
from refshard_sim.conformance.runner import conform, installed_release
from refshard_sim.conformance.worlds import World, Worlds, open_worlds
from refshard_sim.ranks import Outcome, Pool, RankFailure
from refshard_sim.ranks.processes import fork_server


def with_gpus(count, new_pool=None, can_share=False):
    worlds = Worlds("cuda")
    worlds._can_share_gpus = lambda: can_share
    worlds.gpu_count = count
    worlds._new_pool = new_pool
    return worlds


class OnCpus(Pool):
    """Stands in for ranks on GPUs. One call in `gap` meets a collective that the backend lacks."""

    def __init__(self, world_size, gap=0):
        super().__init__(world_size)
        self.calls, self.gap = 0, gap

    def run(self, fn, backend, name, *arguments, timeout):
        self.calls += 1
        if self.gap and "private" not in name and self.calls % self.gap == 0:
            message = "ProcessGroupGloo::send: unsupported device type cuda"
            return Outcome([None], [RankFailure(0, "error", "RuntimeError", message, "")], [""])
        arguments = ["cpu" if isinstance(each, str) and each == "cuda" else each for each in arguments]
        return super().run(refshard_sim.conformance.worlds.call_by_name, name, *arguments, timeout=timeout)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (8, [(4, "nccl", 4), (6, "nccl", 6), (8, "nccl", 8)]),
        (4, [(4, "nccl", 4), (6, "gloo", 4), (8, "gloo", 4)]),
        (2, [(4, "gloo", 2), (6, "gloo", 2), (8, "gloo", 2), (2, "nccl", 2)]),
        (1, [(4, "gloo", 1), (6, "gloo", 1), (8, "gloo", 1), (1, "nccl", 1)]),
    ],
)
def test_nccl_runs_where_each_rank_has_a_gpu(gpus, expected):
    worlds = with_gpus(gpus)
    assert [worlds.world(size) for size in worlds.sizes()] == [World(*each, hosts=1) for each in expected]


def test_where_ranks_can_share_a_gpu_nccl_joins_every_world():
    worlds = with_gpus(1, can_share=True)
    assert [worlds.world(size) for size in worlds.sizes()] == [World(size, "nccl", 1, 1) for size in (4, 6, 8)]


def conform_on_one_gpu(cli, monkeypatch, gap, *options):
    pretend = with_gpus(1, lambda size: OnCpus(size, gap))
    monkeypatch.setattr(refshard_sim.conformance.worlds, "open_worlds", lambda *_: pretend)
    return cli("conform", "--device", "cuda", "--area", "cost", "--cases", 20, "--world", 2, *options)


@pytest.mark.long
def test_the_report_gives_each_cases_backend_and_those_that_could_not_run(cli, monkeypatch):
    result = conform_on_one_gpu(cli, monkeypatch, 3, "--json")
    area = result.json["areas"]["cost"]
    assert (result.status, area["cases"], area["agree"]) == (0, 20, 20)
    assert [(each["ranks"], each["backend"], each["gpus"]) for each in area["worlds"]] == [
        (1, "nccl", 1),
        (2, "gloo", 1),
    ]
    assert sum(each["cases"] for each in area["worlds"]) == 20
    assert area["not_run"][
        "2 ranks over gloo, on 1 GPU of 1 host: ProcessGroupGloo::send: unsupported device type cuda"
    ]
    assert "NCCL could not run on 2 ranks" in result.json["notes"][0]


@pytest.mark.long
def test_an_area_without_cuda_cases_runs_on_cpus_and_says_so(cli, monkeypatch):
    report = conform_on_one_gpu(cli, monkeypatch, 0, "--area", "fsdp", "--json").json
    assert report["areas"]["fsdp"]["worlds"] == [{"ranks": 2, "backend": "gloo", "gpus": 0, "hosts": 1, "cases": 20}]
    assert report["notes"][-1] == "These areas have no CUDA cases, and ran on CPUs: fsdp."


def test_the_areas_about_gpus_are_defaults_only_on_cuda():
    assert default_areas("cuda") == [*default_areas("cpu"), "offload", "stand-in"]


class Unshared(Worlds):
    """Torch, were it to ignore `share_memory`."""

    def run(self, world_size, name, arguments, timeout):
        arguments = [each - {"share_memory"} if isinstance(each, frozenset) else each for each in arguments]
        return super().run(world_size, name, tuple(arguments), timeout)


def test_offload_agrees_on_cpus_and_can_fail(worlds):
    area = conform(["offload"], cases=20, world_sizes=[2], worlds=worlds).areas["offload"]
    assert (area.agree, area.unchecked.total()) == (20, 20)
    case = offload.OffloadCase(Layout((3,), Mesh(2), "S(0)"), "float32", ("share_memory",), "cpu")
    with Unshared() as faulty:
        (mismatch,) = run_case(offload.AREA, case, faulty, installed_release()).unexcused
    assert "(pinned, shared)" in mismatch.message


def test_an_area_whose_cases_cannot_run_is_no_pass(cli, monkeypatch):
    result = conform_on_one_gpu(cli, monkeypatch, 1)
    assert result.status == 2
    assert "cases could not run on 2 ranks over gloo" in result.stdout
    assert "INCOMPLETE" in result.stdout


def test_no_gpu_is_status_2_with_the_reason(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for command in (["conform", "--area", "layout"], ["calibrate"]):
        result = cli(*command, "--device", "cuda")
        assert (result.status, result.stdout) == (2, "")
        assert result.stderr.startswith("refshard: cannot run on the device 'cuda': torch ")


def test_a_torch_with_no_record_is_named(cli, monkeypatch):
    nearest = installed_release()
    monkeypatch.setattr(refshard_sim.conformance.runner, "installed_release", lambda: nearest)
    monkeypatch.setattr(refshard_sim.conformance.runner, "version", lambda _: "2.99.1")
    result = cli("conform", "--area", "layout", "--cases", 1, "--world", 1)
    assert f"torch 2.99.1 has no record, so the nearest, {nearest.name}, is used" in result.stdout


def gather_on_a_shared_gpu(store_file):
    import torch
    import torch.distributed as dist

    from refshard_sim.bridge import cuda

    rank = dist.get_rank()
    dist.destroy_process_group()
    with mock.patch.object(cuda, "visible_gpus", lambda: ["only"]), mock.patch("torch.cuda.set_device") as set_device:
        backend = cuda.take_gpu(rank, "gloo")
    dist.init_process_group(backend, store=dist.FileStore(store_file, 2), rank=rank, world_size=2)
    staged = torch._C._dispatch_has_kernel_for_dispatch_key("_c10d_functional::all_gather_into_tensor", "CUDA")
    gathered = cuda.gather_through_host(torch.tensor([rank]), 2, dist.group.WORLD.group_name)
    return set_device.call_args.args, os.environ["LOCAL_RANK"], staged, gathered.tolist()


def test_ranks_that_share_a_gpu_gather_through_the_host(tmp_path):
    with Pool(2) as pool:
        assert pool.run(gather_on_a_shared_gpu, str(tmp_path / "store")).unwrap() == [((0,), "0", True, [0, 1])] * 2


def issued_on_a_fake_cuda_mesh(rank, src, dst):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor._redistribute import redistribute_local_tensor
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from refshard_sim.bridge.collective_log import CollectiveLog
    from refshard_sim.bridge.dtensors import spec_of

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=src.mesh.size)
    mesh = DeviceMesh("cuda", src.mesh.ranks.tolist())
    before, after = (spec_of(layout, "float32", mesh, True) for layout in (src, dst))
    local = torch.zeros(compute_local_shape_and_global_offset(src.shape, mesh, before.placements)[0])
    with CollectiveLog() as log:
        result = redistribute_local_tensor(local, before, after)
    return log.issued, tuple(result.shape)


@pytest.mark.parametrize(
    ("shape", "mesh", "src", "dst", "rank"),
    [
        ((5, 3), (4,), "S(0)", "S(1)", 3),
        ((13, 6, 7), (2, 4), "S(2),S(0)", "R,S(1)", 5),
        ((100, 70), (8, 8), "P(sum),S(1)", "R,S(0)", 63),
    ],
)
def test_a_cuda_mesh_issues_the_all_to_all_that_the_plan_says(shape, mesh, src, dst, rank):
    src, dst = Layout(shape, Mesh(mesh), src), Layout(shape, Mesh(mesh), dst)
    steps = plan_redistribute(src, dst, topology=Topology("cuda")).steps
    planned = [
        (step.collective.value, tuple(group), int(buffer_shapes(step)[rank].prod()) * 4)
        for step in steps
        for group in src.mesh.groups(step.mesh_dims)
        if rank in group and step.collective is not Collective.NONE
    ]
    assert "all_to_all" in [kind for kind, *_ in planned]
    with Pool(1) as pool:
        assert pool.run(issued_on_a_fake_cuda_mesh, rank, src, dst).unwrap() == [(planned, dst.local_shape(rank))]


@pytest.fixture(scope="module")
def stand_in():
    with open_worlds("stand-in") as worlds:
        yield worlds


def test_the_cuda_cases_pass_on_the_stand_in_and_the_report_says_so(stand_in):
    areas = ["layout", "redistribute", "cost", "ops", "reads", "offload"]
    report = conform(areas, cases=12, world_sizes=[4], worlds=stand_in)
    assert [area.divergences for area in report.areas.values()] == [[]] * len(areas)
    assert (report.exit_status, report.device) == (0, "stand-in")
    assert report.cases_by_world == {World(4, "a stand-in for nccl", 0, 1): 12 * len(areas)}
    assert report.notes[0].startswith("CPUs and Gloo stood in for CUDA and NCCL.")


def test_the_stand_in_does_what_we_claim_of_cuda_and_nccl(stand_in):
    area = conform(["stand-in"], world_sizes=[2], worlds=stand_in).areas["stand-in"]
    assert ([each.mismatches for each in area.divergences], area.agree) == ([], 28)


def test_a_claim_that_does_not_hold_diverges_and_has_a_reproducer(stand_in, monkeypatch):
    def with_a_lenient_cuda(size, name, arguments, timeout):
        with Pool(size, "stand-in", "nccl") as pool:
            pool.run(lambda: __import__("refshard_sim.standin.kernels").standin.kernels.ON_GPU.clear())
            return pool.run(refshard_sim.conformance.worlds.call_by_name, name)

    area, case = get_area("stand-in"), "cuda_multiplies_no_integer_matrices"
    monkeypatch.setattr(stand_in, "run", with_a_lenient_cuda)
    assert "nothing raised" in run_case(area, case, stand_in, installed_release()).unexcused[0].message
    script = area.script(case, installed_release())
    assert compile(script, "reproducer", "exec") and f"    {case}()" in script and "refshard" not in script


def test_on_cuda_an_op_sends_an_all_to_all(stand_in):
    rows, columns = (Layout((8, 8), Mesh(4), placements) for placements in ("S(0)", "S(1)"))
    check = run_case(ops.AREA, OpCase("add", (rows, columns)), stand_in, installed_release())
    assert (check.verdict, check.unchecked) == ("agree", set())


@pytest.mark.parametrize("dtype", ["int16", "uint32", "float8_e8m0fnu"])
def test_a_dtype_that_nccl_lacks_is_a_refusal(dtype, stand_in):
    case = LayoutCase(Layout((8,), Mesh(4), "S(0)"), dtype, True, None)
    check = run_case(layout.AREA, case, stand_in, installed_release())
    assert (check.verdict, check.refused) == ("agree", True)


def test_no_product_of_integers_is_drawn_for_cuda():
    def is_one(case):
        return isinstance(case, OpCase) and (case.op, case.dtype) == ("mm", "int64")

    briefly = settings(max_examples=300, phases=[Phase.generate])
    assert find(ops.AREA.cases(2, "cpu"), is_one, settings=briefly)
    with pytest.raises(NoSuchExample):
        find(ops.AREA.cases(2, "cuda"), is_one, settings=briefly)


def test_with_gpus_the_fork_server_imports_nothing_that_ranks_have_needed(monkeypatch):
    name = "torch.utils.hipify.version"
    fork_server().expect_imports([name])
    monkeypatch.setattr(fork_server(), "count_gpus", lambda: 8)
    with Pool(1) as pool:
        assert pool.run(lambda: name in __import__("sys").modules).unwrap() == [False]
