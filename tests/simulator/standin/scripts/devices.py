"""Each way to name a GPU, and the rest of `torch.cuda` and `torch.accelerator`."""

import copy
import io
import pickle
import threading

import numpy as np
import torch
from checks import GPU, LOCAL_RANK, WORLD, raises, run_checks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CPU = torch.device("cpu")
made_before_any_gpu = torch.ones(2) * 2
torch.cuda.set_device(LOCAL_RANK)


def check_each_spelling():
    for device in ("cuda", f"cuda:{LOCAL_RANK}", LOCAL_RANK, GPU, torch.device(LOCAL_RANK), torch.device("cuda")):
        host = torch.ones(2)
        made = [
            *(host.to(device), host.cuda(device), host.to(device=device, dtype=torch.half, non_blocking=True)),
            *(torch.zeros(2, device=device), torch.arange(3, device=device), torch.tensor([1], device=device)),
            *(torch.ones_like(host, device=device), host.new_zeros(2, device=device)),
            *(torch.as_tensor(np.ones(2), device=device), torch.randn(2, device=device)),
            *(nn.Linear(2, 2, device=device).weight, nn.Linear(2, 2).to(device).bias),
            nn.Linear(2, 2, device="meta").to_empty(device=device).weight,
        ]
        assert [(each.device, each.is_cuda, each.is_cpu) for each in made] == [(GPU, True, False)] * len(made)
        assert host.device == CPU
    assert isinstance(GPU, torch.device) and pickle.loads(pickle.dumps(GPU)) == GPU
    with raises("invalid device ordinal"):
        torch.ones(1, device=torch.cuda.device_count())


def check_results_stay_where_their_inputs_are():
    on_gpu, on_host = torch.ones(2, 2).cuda(), torch.ones(2, 2)
    assert {(on_gpu @ on_gpu).device, torch.cat([on_gpu, on_gpu]).device, (torch.tensor(2) * on_gpu).device} == {GPU}
    assert {(on_host @ on_host).device, on_gpu.cpu().sum().device, (made_before_any_gpu + 1).device} == {CPU}
    assert (torch.from_numpy(np.ones(2)) + 1).device == CPU and on_host.type_as(on_gpu).device == GPU
    assert on_host.to(on_gpu).device == GPU and on_gpu.get_device() == LOCAL_RANK
    other = (LOCAL_RANK + 1) % torch.cuda.device_count()
    assert (on_gpu.to(other) + 1).device == torch.device("cuda", other)
    for device in (CPU, GPU):
        layer = copy.deepcopy(nn.Linear(2, 2).to(device))
        layer(torch.ones(2, device=device)).sum().backward()
        assert layer.weight.device == layer.weight.grad.device == device


def check_a_move_copies():
    host = torch.zeros(2)
    moved = host.cuda()
    assert moved.cuda() is moved and moved.to(GPU) is moved and host.cpu() is host
    moved += 1
    moved.cpu().add_(1)
    assert (host.tolist(), moved.tolist()) == ([0, 0], [1, 1])


def check_legacy_types():
    assert torch.cuda.LongTensor([1]).type() == "torch.cuda.LongTensor"
    assert isinstance(torch.ones(1).type(torch.cuda.HalfTensor), torch.cuda.HalfTensor)


def check_default_device():
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.device == GPU and torch.ones(1, device="cpu").device == CPU
    torch.set_default_device("cuda")
    assert torch.randn(1).device == torch.get_default_device() == GPU
    torch.set_default_device(None)
    assert torch.ones(1).device == CPU


def check_map_location():
    file = io.BytesIO()
    torch.save({"weight": torch.ones(2).cuda()}, file)
    for where, device in [(None, GPU), ("cpu", CPU), (GPU, GPU), ("cuda", GPU), (lambda s, _: s.cuda(LOCAL_RANK), GPU)]:
        file.seek(0)
        assert torch.load(file, map_location=where)["weight"].device == device


def check_pinned_memory():
    assert torch.ones(2).pin_memory().is_pinned() and torch.empty(2, pin_memory=True).is_pinned()
    assert not torch.ones(2).is_pinned()
    for workers in (0, 1):
        [(batch,)] = DataLoader(TensorDataset(torch.ones(2, 3)), 2, num_workers=workers, pin_memory=True)
        assert batch.is_pinned() and batch.device == CPU and batch.cuda(non_blocking=True).device == GPU


def check_other_threads():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1, device=GPU) + 1))
    thread.start()
    thread.join()
    assert made[0].device == GPU


def check_counts_and_the_current_device():
    for module in (torch.cuda, torch.accelerator):
        assert module.is_available() and module.device_count() == WORLD
    assert torch.cuda.current_device() == torch.accelerator.current_device_index() == LOCAL_RANK
    assert torch.accelerator.current_accelerator().type == "cuda"
    with torch.cuda.device(0):
        assert torch.ones(1).cuda().device.index == 0
    assert torch.cuda.current_device() == LOCAL_RANK
    assert torch.cuda.get_device_capability() >= (8, 0) and torch.cuda.get_device_name()


def check_streams_and_events():
    side, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.cuda.nvtx.range("side"):
        assert torch.cuda.current_stream() == side and isinstance(side, torch.Stream)
        torch.ones(1, device=GPU).record_stream(side)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) >= 0 and torch.Stream(GPU).record_event().query()


def check_memory_figures():
    kept = torch.ones(8, device=GPU)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_peak_host_memory_stats()
    torch.cuda.set_sync_debug_mode(torch.cuda.get_sync_debug_mode())
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    assert kept.nbytes <= torch.cuda.memory_allocated() <= torch.cuda.max_memory_reserved() and 0 < free < total
    assert torch.cuda.memory_stats()["num_ooms"] == 0 and torch.cuda.get_device_properties(0).total_memory > 0


def check_each_device_has_a_generator():
    torch.manual_seed(1)
    host_state, first = torch.get_rng_state(), torch.randn(4, device=GPU)
    gpu_state = torch.cuda.get_rng_state()
    dropped = nn.functional.dropout(torch.ones(64, device=GPU) * 2)
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.cuda.set_rng_state(gpu_state)
    torch.randn(3), torch.randperm(3), nn.functional.dropout(torch.ones(3) * 2), nn.Linear(2, 2)
    assert torch.equal(nn.functional.dropout(torch.ones(64, device=GPU) * 2), dropped)
    torch.cuda.manual_seed(1)
    assert torch.cuda.initial_seed() == 1 and torch.equal(torch.randn(4, device=GPU), first)
    assert not torch.equal(torch.randn(4, device=GPU), first)


def check_a_generator_of_ones_own():
    generator = torch.Generator(device="cuda").manual_seed(5)
    state, default_state = generator.get_state(), torch.cuda.get_rng_state()
    draws = [torch.randperm(20, generator=generator, device=GPU).tolist() for _ in range(2)]
    generator.set_state(state)
    assert torch.randperm(20, generator=generator, device=GPU).tolist() == draws[0] != draws[1]
    assert isinstance(generator, torch.Generator) and torch.equal(torch.cuda.get_rng_state(), default_state)


def check_recomputation_draws_the_same_numbers():
    for device in (GPU, CPU):
        for reentrant in (False, True):
            ones = torch.ones(64, device=device, requires_grad=True)
            kept = torch.utils.checkpoint.checkpoint(
                lambda x: nn.functional.dropout(x * torch.rand(1).item()), ones, use_reentrant=reentrant
            )
            kept.sum().backward()
            torch.testing.assert_close(ones.grad, kept.detach())


def check_autocast():
    layer, batch = nn.Linear(4, 4).cuda(), torch.ones(2, 4, device=GPU)
    with torch.autocast("cuda"):
        assert torch.is_autocast_enabled() and layer(batch).dtype == torch.float16
        with torch.autocast("cuda", enabled=False):
            assert layer(batch).dtype == torch.float32
    with torch.autocast("cuda", torch.bfloat16):
        hidden = layer(batch)
        kept_wide = hidden.softmax(-1), hidden.sum(), hidden**2, nn.functional.layer_norm(hidden, [4]), hidden.norm()
        assert hidden.dtype == torch.bfloat16 and {each.dtype for each in kept_wide} == {torch.float32}
    assert layer(batch).dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def check_grad_scaler_and_fused_optimizers():
    for options in ({"fused": True}, {"foreach": True}, {"capturable": True}):
        layer, scaler = nn.Linear(4, 4).cuda(), torch.amp.GradScaler("cuda", init_scale=8)
        optimizer = torch.optim.AdamW(layer.parameters(), **options)
        for factor, is_skipped in ((1, False), (float("inf"), True)):
            before = layer.weight.clone()
            with torch.autocast("cuda"):
                loss = layer(torch.ones(4, device=GPU)).sum() * factor
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(layer.weight, before) == is_skipped
        assert scaler.get_scale() == 4


def check_attention_kernels_and_compile():
    query = torch.randn(1, 2, 8, 16, device=GPU, dtype=torch.bfloat16)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert nn.functional.scaled_dot_product_attention(query, query, query, dropout_p=0.1).is_cuda
    assert torch.compile(nn.LSTM(2, 2).cuda())(torch.ones(1, 2, device=GPU))[0].is_cuda


def check_integers_are_counted_and_not_multiplied():
    assert torch.histc(torch.tensor([0, 1, 1], device=GPU), bins=2, min=0, max=2).tolist() == [1, 2]
    integers = torch.ones(2, 2, dtype=torch.int64)
    assert (integers @ integers).tolist() == [[2, 2], [2, 2]]
    with raises("not implemented for 'Long'"):
        integers.cuda() @ integers.cuda()


run_checks(globals())
