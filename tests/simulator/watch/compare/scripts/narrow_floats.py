"""`narrow_floats.py DEVICE FILE [wide]`: write what a script can see of its dtypes, in each of many situations."""

import copy
import io
import json
import sys
import threading
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import bfloat16, float16, float32, nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed._shard import sharded_tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel.distributed import DistributedDataParallel, _MixedPrecision
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from refshard_sim.capture.training import widening

device, report, is_wide = sys.argv[1], Path(sys.argv[2]), "wide" in sys.argv[3:]
weight = torch.arange(32.0).view(8, 4).bfloat16()
saved = {"weight": weight, "tied": weight, "parameter": nn.Parameter(weight.clone())}
torch.save(saved, zipped := io.BytesIO())
torch.save(saved, legacy := io.BytesIO(), _use_new_zipfile_serialization=False)
safetensors.torch.save_file({"weight": weight}, report.with_suffix(".safetensors"))
if is_wide:
    widening.widen()
dist.init_process_group("nccl" if device == "cuda" else "gloo")


def mlp(**options):
    layers = nn.Linear(4, 8, **options), nn.LayerNorm(8, **options), nn.GELU(), nn.Linear(8, 2, **options)
    return nn.Sequential(*layers).to(device)


def batch(dtype=float32):
    return torch.randn(3, 4, device=device).to(dtype)


def trained(model, first_layer, dtype=float32):
    seen = []
    first_layer.register_forward_hook(lambda layer, args, out: seen.extend([*args, layer.weight.clone(), out]))
    for _ in range(2):
        model.zero_grad()
        (output := model(batch(dtype))).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    parameter = next(model.parameters())
    return [*seen, output, parameter, parameter.grad]


def float32_only():
    sizes = {bfloat16: torch.finfo(bfloat16).bits, float16: torch.promote_types(float16, bfloat16)}
    with torch.autocast(device, enabled=False):
        trained(model := mlp().float(), model[0])
    torch.set_float32_matmul_precision("medium")
    return [sizes, torch.get_float32_matmul_precision(), widening.has_widened()]


def loader():
    """Only the worker asks for a narrow float."""
    [samples] = DataLoader(
        torch.ones(2, 2),
        2,
        num_workers=1,
        collate_fn=lambda rows: torch.stack(rows).half(),
        multiprocessing_context="fork",
    )
    return [samples, widening.has_widened() == is_wide]


def casts():
    full = batch()
    narrow, half = full.bfloat16(), full.half()
    of_full = [full.float(), full.to(narrow), full.type_as(half), full.to(device, bfloat16), full.type(narrow.type())]
    of_full += [full.type(torch.HalfTensor), full.type(float16), torch.as_tensor(full, dtype=bfloat16)]
    of_narrow = [narrow.float(), narrow.half(), narrow.bfloat16(), narrow.double(), narrow.to(device), narrow.cpu()]
    of_narrow += [narrow.type_as(full), narrow.to(device, float32), narrow.type(torch.FloatTensor)]
    shared = [cast.data_ptr() in (full.data_ptr(), narrow.data_ptr()) for cast in of_full + of_narrow]
    others = [full.long().half(), narrow.to(torch.float8_e4m3fn), torch.from_numpy(np.ones(3, np.float16))]
    others += [type(float(half.sum())), narrow.type(), half.type(), torch.finfo(narrow.dtype).eps]
    return [*of_full, *of_narrow, *others, shared]


def ops():
    full = batch()
    narrow = full.bfloat16()
    return [
        *(narrow + full, narrow + full.half(), narrow * full.sum(), narrow @ narrow.T, 1 / narrow, narrow[[0, 1]]),
        *(narrow.sum(dtype=float32), F.softmax(full, -1, dtype=bfloat16), *narrow.max(0), torch.cat([narrow, full])),
        *(narrow.new_zeros(3), torch.zeros_like(narrow, dtype=float32), torch.ones(2, dtype=float16, device="meta")),
        *(full.clone().add_(narrow), narrow.clone().add_(full), full.view_as(narrow), copy.deepcopy(narrow)),
        *(*torch._foreach_norm([narrow, full]), torch.result_type(narrow, 2.0)),
    ]


def bits():
    raw = torch.zeros(2, dtype=torch.uint8)
    carved = raw.view(bfloat16)
    before = (carved + torch.zeros(1)).tolist()
    raw.copy_(torch.tensor([128, 63]))
    read = torch.frombuffer(bytearray(b"\x80\x3f"), dtype=bfloat16)
    given = torch.empty(0, dtype=bfloat16).set_(torch.from_numpy(raw.numpy().copy()).untyped_storage())
    source, target = torch.ones(2, 2, dtype=bfloat16, device=device), torch.zeros(2, 2, dtype=bfloat16, device=device)
    moved = target.view(torch.uint8)
    dist.all_gather([moved], source.view(torch.uint8), async_op=True).wait()
    moved[1].view(bfloat16).mul_(2)
    return [before, carved.tolist(), read, read.tolist(), given, given.tolist(), moved, moved.tolist(), target.tolist()]


def modules():
    model = mlp().to(bfloat16)
    return [*trained(model, model[0], bfloat16), mlp(dtype=float16).float()[0].bias]


def default_dtype():
    torch.set_default_dtype(bfloat16)
    seen = [torch.get_default_dtype(), mlp()[0].weight, torch.ones(2, dtype=float32), torch.arange(3) / 2]
    torch.set_default_dtype(float32)
    return [*seen, torch.ones(2)]


def autocast():
    model, scaler, seen = mlp(), torch.amp.GradScaler(device, 4.0), []

    class Gram(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=device)
        def forward(_, rows):
            return rows @ rows.T

        @staticmethod
        @torch.amp.custom_bwd(device_type=device)
        def backward(_, gradient):
            seen.extend([gradient, torch.get_autocast_dtype(device), torch.zeros(2, dtype=bfloat16)])
            return gradient @ torch.ones(3, 2, device=device)

    with torch.autocast(device):
        gram = Gram.apply(output := checkpoint(model, batch(), use_reentrant=False))
        loss = F.mse_loss(gram, torch.zeros_like(gram))
        seen += [torch.get_autocast_dtype(device), output, gram, loss, output.softmax(-1), model[:2](batch())]
    output.register_hook(seen.append)
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(model.parameters()))
    return [*seen, model[0].weight.grad, model(batch())]


def loaded():
    seen = []
    states = [torch.load(io.BytesIO(file.getvalue()), weights_only=file is zipped) for file in (zipped, legacy)]
    for state in [*states, safetensors.torch.load_file(report.with_suffix(".safetensors"))]:
        layer = nn.Linear(4, 8, bias=False)
        layer.load_state_dict(state, strict=False, assign=True)
        again = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))["weight"]
        seen += [*state.values(), layer.weight, layer(torch.ones(4, dtype=bfloat16)), again[7].tolist()]
    return [*seen, states[0]["weight"].data_ptr() == states[0]["tied"].data_ptr()]


def thread():
    seen = []
    worker = threading.Thread(target=lambda: seen.append(torch.ones(2, dtype=bfloat16) @ torch.ones(2).bfloat16()))
    worker.start()
    worker.join()
    return seen


def fsdp2():
    mesh, mixed, pure = dist.init_device_mesh(device, (1,)), mlp(), mlp(dtype=bfloat16)
    fully_shard(mixed, mesh=mesh, mp_policy=MixedPrecisionPolicy(bfloat16, float32))
    fully_shard(pure, mesh=mesh)
    return [*trained(mixed, mixed[0]), *trained(pure, pure[0], bfloat16), pure[0].weight.full_tensor()]


def collectives():
    total = all_reduce(batch(bfloat16), "sum", dist.group.WORLD)
    shard = sharded_tensor.Shard.from_tensor_and_offsets(batch(bfloat16), [0, 0], 0)
    metadata = sharded_tensor.ShardedTensorMetadata([shard.metadata], (3, 4), sharded_tensor.TensorProperties(bfloat16))
    whole = sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata([shard], metadata)
    return [total, total * 2, whole.local_tensor()]


def compressed():
    model = DistributedDataParallel(mlp())
    model.register_comm_hook(None, fp16_compress_hook)
    return trained(model, model.module[0])


def policies():
    first, second = mlp(), mlp()
    sharded = FullyShardedDataParallel(first, mixed_precision=MixedPrecision(bfloat16, bfloat16, bfloat16))
    replicated = DistributedDataParallel(second, mixed_precision=_MixedPrecision(bfloat16, bfloat16, bfloat16))
    return trained(sharded, first[0]) + trained(replicated, second[0])


def described(value):
    if not isinstance(value, torch.Tensor):
        return str(value)
    text = f"{value.dtype} on {value.device}"
    return f"{text}, left narrow" if is_wide and value.is_floating_point() and value.element_size() == 2 else text


cases = [float32_only, loader, casts, ops, bits, modules, default_dtype, autocast, loaded, thread]
cases += [fsdp2, collectives, compressed]
if device == "cuda":
    cases.append(policies)
report.write_text(json.dumps({case.__name__: list(map(described, case())) for case in cases}))
