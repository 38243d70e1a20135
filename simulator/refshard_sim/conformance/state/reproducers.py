"""For each area about state dicts, the lines of a reproducer. They leave this rank's answers in the dict `seen`."""

from dataclasses import replace

from refshard.cases.state import FsdpCase, SavePlanCase, ShardedCase, StateDictCase
from refshard_sim.conformance import scripts
from refshard_sim.conformance.state.scripts import distributed_code, shards_code, spec_code, value_code

_BOXES = "[(tuple(each.shard_offsets), tuple(each.shard_sizes), str(each.placement)) for each in {}]"


def sharded_tensor_lines(case: ShardedCase) -> list[str]:
    tensor = case.tensor
    if case.operation == "gather":
        dtype = f"torch.{tensor.dtype}"
        return [
            f"out = torch.zeros({tensor.shape}, dtype={dtype}) if rank == {case.root} else None",
            f"{value_code(tensor)}.gather({case.root}, out{f', dtype={dtype}' if case.names_dtype else ''})",
            'seen["gathered"] = show(out)',
        ]
    if case.operation == "shard":
        return [
            f"group = {f'dist.new_group({list(case.group)})' if case.group else None}",
            f"if rank in {list(case.group or range(case.world_size))}:",
            f"    cut = {spec_code(tensor)}.shard({value_code(replace(tensor, owners=()))}, {case.root}, group)",
            '    seen["local shards"] = show(cut)[2]',
            f'    seen["shards"] = {_BOXES.format("cut.metadata().shards_metadata")}',
        ]
    built = f"{spec_code(tensor)}.build_metadata(torch.Size({tensor.shape}), None).shards_metadata"
    return [
        f"shards = {built if case.operation == 'metadata' else shards_code(tensor)}",
        'seen["shard sizes"] = [tuple(each.shard_sizes) for each in shards]',
        f'seen["shards"] = {_BOXES.format("shards")}',
        'seen["overlap check"] = refused(specs._internals.validate_non_overlapping_shards_metadata, shards)',
        f'seen["tensor check"] = refused(specs._internals.check_tensor, shards, {tensor.shape})',
    ]


def save_plan_lines(case: SavePlanCase) -> list[str]:
    options = f"dedup_save_to_lowest_rank={case.lowest_rank}, enable_plan_caching={bool(case.earlier)}"
    save = [
        f"for turn, state in enumerate(saves if rank < {case.savers} else []):",
        f"    saver = dcp.DefaultSavePlanner({options})",
        '    saved = dcp.save(state, checkpoint_id=f"{folder}/{turn}", planner=saver, process_group=savers)',
        '    tensors = {key: each for key, each in saved.state_dict_metadata.items() if hasattr(each, "chunks")}',
        '    seen["saved dtypes"] = sorted((key, str(each.properties.dtype)[6:]) for key, each in tensors.items())',
        '    seen["chunks"] = {k: [(tuple(c.offsets), tuple(c.sizes)) for c in v.chunks] for k, v in tensors.items()}',
        "    sizes = lambda data: data and (tuple(data.chunk.sizes), tuple(data.size))",
        "    writes = [(each.type.name, index(each.index), sizes(each.tensor_data)) for each in saver.plan.items]",
        '    seen["final plan"] = saver.plan.usable and writes',
    ]
    load = [
        f"if rank < {case.loaders}:",
        f"    loader = dcp.DefaultLoadPlanner(allow_partial_load={case.partial})",
        f'    dcp.load(wanted, checkpoint_id=f"{{folder}}/{len(case.earlier)}", planner=loader, process_group=loaders)',
        '    seen["loaded"] = show(wanted)',
        "    box = lambda read: map(tuple, (read.storage_offsets, read.dest_offsets, read.lengths))",
        "    reads = loader.create_local_plan().items",
        '    seen["reads"] = [(r.type.name, index(r.storage_index), index(r.dest_index), *box(r)) for r in reads]',
    ]
    return [
        f"saves = {value_code([*case.earlier, case.saved])}",
        f"wanted = {value_code(case.wanted)}",
        f"savers, loaders = (dist.new_group(list(range(size))) for size in {case.savers, case.loaders})",
        "index = lambda at: (at.fqn, None if at.offset is None else tuple(at.offset), at.index)",
        *(line for lines in (save, load) for line in ["with failing_together():", *scripts.indented(lines)]),
    ]


def state_dict_lines(case: StateDictCase) -> list[str]:
    on = case.options
    checked, chosen = f"type_check={'no_type_check' not in on}", f"ranks_only={case.ranks_only}"
    offload, cpu = f"cpu_offload={'cpu_offload' in on}", 'torch.device("cpu")'
    calls = {
        "gather": [f'seen["result"] = show(utils._gather_state_dict(state, {chosen}, {offload}, {checked}))'],
        "offload": [f'seen["result"] = show(utils._offload_state_dict_to_cpu(state, {chosen}, {checked}))'],
        "copy": [f'seen["result"] = show(utils._copy_state_dict(state, other, {checked}))'],
        "create": [f"print(utils._create_cpu_state_dict(state, share_memory={'share_memory' in on}))"],
        "similar": ['seen["answer"] = utils._check_state_dict_similarity(state, other)'],
        "broadcast": [
            f"utils._broadcast_state_dict({{}} if rank else state, other, {cpu}, strict={'strict' in on}, {offload})",
            'seen["result"] = show(other)',
        ],
        "distribute": [f"utils._distribute_state_dict(state, other, {cpu})", 'seen["result"] = show(other)'],
        "flatten": [
            'seen["visited"] = []',
            'utils._traverse_state_dict(state, lambda path, _: seen["visited"].append(path))',
        ],
    }
    return [
        f"state = {value_code(case.state)}",
        f"other = {value_code(case.other)}",
        *calls[case.operation],
        'seen["input"], seen["second argument"] = show(state), show(other)',
    ]


def _weight_code(case: FsdpCase) -> str:
    tensor = case.tensor
    if tensor.layout:
        return distributed_code(tensor, tensor.layout, "row", "mesh.get_coordinate()[-1]")
    if not tensor.owners:
        return value_code(tensor)
    spec = f'specs.ChunkShardingSpec({tensor.dim}, [f"rank:{{each}}/cpu" for each in row.mesh.tolist()])'
    return f"sharded({value_code(replace(tensor, owners=()))}, {spec}, row.get_group())"


def _extension_lines(name: str) -> list[str]:
    if name in ("none", "tensor-parallel"):
        return [f"extension = {None if name == 'none' else 'DTensorExtensions(torch.cpu)'}"]
    value = "flipped" if name == "flipping" else None
    return [
        "extension = DTensorExtensions(torch.cpu)",
        f"extension.pre_flatten_transform = lambda tensor: (tensor.flip(0), {value!r})",
        "extension.post_unflatten_transform = lambda tensor, value: tensor.flip(0)",
    ]


def fsdp_lines(case: FsdpCase) -> list[str]:
    given = "mesh[mesh.mesh_dim_names[0]]" if case.extension != "none" and case.mesh.ndim > 1 else "mesh"
    calls = {
        "flatten": [
            "flat, value = hooks._ext_pre_flatten_transform(tensor, extension)",
            'seen["flat"] = show(flat), value is None',
            'seen["restored"] = show(hooks._ext_post_unflatten_transform(flat, value, extension))',
        ],
        "chunk_tensor": [
            "torch.accelerator.device_count = lambda: 1  # CPU placements ignore it, but asking can need a driver",
            "group = mesh.get_group(0)",
            "cut = hooks._ext_chunk_tensor(tensor, dist.get_rank(group), group.size(), 1, group, extension)",
            "inner, shards = hooks._ext_pre_load_state_dict_transform(cut, extension)",
            "outer = [0] * tensor.ndim if inner is cut else cut.local_shards()[0].metadata.shard_offsets",
            'seen["held"] = [show(each.tensor) for each in shards]',
            'seen["held at"] = [tuple(map(sum, zip(outer, each.metadata.shard_offsets))) for each in shards]',
            'seen["holder"] = [each.metadata.placement.rank() for each in shards]',
            f'seen["inner boxes"] = {_BOXES.format("inner.metadata().shards_metadata")}',
        ],
        "chunk_dtensor": [
            f"cut = hooks._ext_chunk_dtensor(tensor, rank, {given}, extension)",
            'seen["shape"], seen["chunked"] = tuple(cut.shape), show(cut)',
            'seen["gathered"] = show(hooks._ext_all_gather_dtensor(cut, mesh, extension))',
        ],
    }
    return [
        *scripts.mesh_lines(case.mesh),
        "row = mesh[mesh.mesh_dim_names[-1]]",
        f"tensor = {_weight_code(case)}",
        *_extension_lines(case.extension),
        *calls[case.hook],
    ]
