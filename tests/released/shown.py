"""What the manual shows that cannot be read off its code. Bring this up to date before recording a release."""

# Names whose module only the text around them gives.
PATHS = {
    "refshard": "CheckpointError DistArray InputError LocalShard ShardedArray UnavailableError UnsupportedError",
    "refshard.ops": "Choice OpSchema propagate_op_sharding",
    "refshard.redistribute": "gradient_layout plan_backward plan_from_local_backward plan_to_local_backward",
    "refshard.storage": "CheckpointError Opaque",
    "refshard.strategies": "dtypes layout_pairs layouts meshes shapes",
    "refshard_sim": "__main__",
    "refshard_sim.watch": "Interrupted",
}

# Optional arguments that only a table or a sentence shows, by the name of the function.
ARGUMENTS = {
    "assert_conforms": "expected rtol atol",
    "assert_matches_dense": "inputs",
    "assert_trains_alike": "args nproc steps reference reference_args reference_nproc same_data hints device timeout",
    "check_rule": "shapes dtypes when meshes max_cases seed gradients grad_placements",
    **dict.fromkeys(["explain", "to_html", "to_svg", "to_text"], "rank"),
    **dict.fromkeys(["layout_pairs", "layouts"], "partial strided"),
    "open_checkpoint": "storage_options timeout",
    "place": "flags",
    "placements_of": "stage_dim",
    **dict.fromkeys(["plan_backward", "plan_from_local_backward", "plan_to_local_backward"], "torch"),
    **dict.fromkeys(["plan_reads", "plan_redistribute", "plan_move", "layout_model"], "dtype torch"),
    "ranks": "timeout device",
    "redistribute": "allow_partial",
    "save": "planner check_replicas",
    "load": "planner",
    "to_local": "grad_placements",
    "LocalShard": "tensor metadata",
}
# The manual gives these defaults, but a program that leaves them out asks for our best choice.
FREE_DEFAULTS = {"steps"}

# A program that makes one of each object, whose class need not have a name that the manual shows.
SAMPLES = """
import numpy as np
import refshard as rs
from refshard import checkpoint, ops, state_dict
from refshard_sim.oracle.checker import check_files
from refshard_sim.ranks import Pool
from refshard_sim.watch import Interrupted

mesh = rs.Mesh(2)
src, dst = rs.Layout((5, 4), mesh, "S(0)"), rs.Layout((5, 4), mesh, "S(1)")
x = rs.distribute(np.ones((5, 4)), mesh, "S(0)")
plan, reads = rs.plan_redistribute(src, dst), rs.plan_reads(src, dst)
with rs.trace() as sent:
    x @ x.transpose()
rules = rs.PlacementRules(mesh, "S(0)")
model = rs.read_model({"w": (5, 4)})
move = rs.plan_move(model, rules, rs.PlacementRules(mesh, "S(1)"))
spec = rs.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
saved = checkpoint.save({"w": x})
loads = checkpoint.load({"w": state_dict.empty(dst, "float64")}, saved)
ckpt = rs.open_checkpoint("tests/data/checkpoints/intact/dev-basic-t216")
megatron = rs.open_checkpoint("tests/data/checkpoints/writers/megatron-0.13")
report = check_files([f"{STORED}/rank-0.ops", f"{STORED}/rank-1.ops"])
with Pool(1) as pool:
    outcome = pool.run(int)
"""
_DRAWN = "explain trace_element trace_local to_text to_svg to_html"
_TRAFFIC = "bytes_sent bytes_received padding_bytes peak_buffer"
_OPERATORS = "__add__ __sub__ __mul__ __rmul__ __truediv__ __neg__ __matmul__ __iadd__ __getitem__ __setitem__"
MEMBERS = {
    "mesh": "members submesh coordinate flatten size device_type __getitem__",
    "src": f"{_DRAWN} mesh indices runs local_shapes offsets local_strides is_box shard_order partials "
    "pasted_dtype reported_offsets",
    "src.trace_element((4, 2))": "element locations ranks local",
    "src.trace_element((4, 2)).locations[0]": "ranks local",
    "x": f"{_DRAWN} {_OPERATORS} __array_ufunc__ __array_function__ layout mesh local locals full redistribute "
    "requires_grad_ detach backward grad to_local sum softmax astype fill",
    "plan": f"{_DRAWN} {_TRAFFIC} src dst lower_bound follows_torch defects backend_limit predicted_time",
    "plan.steps[0]": "mesh_dims src dst collective",
    "rs.Collective": "NONE ALL_GATHER REDUCE_SCATTER",
    "rs.defects.ledger()[0]": "id cause upstream severity reach symptom pinned",
    "reads": f"{_DRAWN} for_rank apply counts bytes_needed bytes_read defects",
    "reads.for_rank(0)[0]": "storage_offsets dest_offsets lengths",
    "sent": "events collectives forward backward",
    "sent.forward": "collectives",
    "sent.events[-1]": "op strategy choice collectives",
    "sent.events[-1].choice": "candidates strategy reason inputs outputs plans",
    "ops.OpSchema('add', [src])": "args_spec kwargs_schema",
    "ops.OpSchema('add', [src]).args_spec[0]": "ndim mesh",
    "rules": "layout",
    "model": "nbytes matching placements to_json __getitem__ __iter__",
    "model['w']": "shape dtype",
    "rs.layout_model(model, rules)": "bytes padding_bytes counts imbalance uneven replicated hazards",
    "move": "gather torch direct bound lower_bound sends receives keeps",
    "move.gather": f"{_TRAFFIC} slow_bytes peak_memory time defects",
    "move.bound": "bytes_received slow_bytes peak_memory time",
    "next(iter(move.receives(0)))": "key sender receiver offsets source_offsets target_offsets lengths bytes",
    "rs.plan_reads(rules, rules, shapes=model)": "counts bytes_needed bytes_read amplification imbalance busiest_file",
    "spec.build_metadata((5,))": "shards_metadata",
    "spec.shard(np.arange(5))": "local_tensor gather to_dist_array",
    "rs.ShardedArray": "init_from_local_shards from_dist_array",
    "saved": "plans",
    "saved.plans[0]": "items",
    "saved.plans[0].items[0]": "index",
    "saved.plans[0].items[0].index": "fqn",
    "loads[0]": "items",
    "loads[0].items[0]": "lengths dest_index",
    "checkpoint.DefaultSavePlanner()": "set_up_planner create_local_plan create_global_plan",
    "checkpoint.DefaultLoadPlanner()": "set_up_planner create_local_plan create_global_plan",
    "state_dict.traits_of(np.ones(1))": "device pin_memory share_memory requires_grad",
    "ckpt": "files format framework __getitem__",
    "ckpt['w.row']": "offsets sizes files __getitem__ __array__",
    "megatron['optimizer.state.exp_avg.decoder.final_layernorm.weight']": "stored",
    "megatron['args']": "name args state",
    "rs.CheckpointError": "finding",
    "report": "findings",
    "report.findings[0]": "kind",
    "Interrupted": "report",
    "pool": "run __enter__ __exit__",
    "outcome": "unwrap failures",
}

# Keys are written as for a shell: `a.{b,c}` is `a.b` and `a.c`. `[]` is any item of a list, and `*` any key.
_MESH = "mesh.{shape,names,ranks,flattened}"
_TENSOR = "torch shape dtype defects[].{id,cause,upstream} explanation[].{heading,paragraphs}"
_TRACE = "trace.{element,chunk} trace.locations[].{when,placements,ranks,local}"
_PLAN = (
    "{src,dst}.{mesh,placements} device devices_per_host planner algorithm follows_torch bytes_sent bytes_received "
    "padding_bytes peak_buffer lower_bound cost predicted_time public_refusal backend_limit "
    "steps[].{action,collective,mesh_dims,src,dst,dtype,bytes_sent,bytes_received,padding_bytes}"
)
_WAY = "{bytes_sent,bytes_received,padding_bytes,slow_bytes,peak_buffer,peak_memory,time,defects}"
_COMPARISON = (
    "findings compared uncompared why_uncompared inconclusive agrees notes noise resolution "
    "measurements[].{kind,name,step,error,allowance} steps nproc reference_nproc torch"
)
_WORLD = "worlds[].{ranks,backend,gpus,hosts,cases}"
JSON_KEYS = {
    "layout --json 9 --mesh dp=2,tp=2 --placements SS(0,2),R --explain --element 4": (
        f"{_TENSOR} {_TRACE} {_MESH} placements shard_order local_shapes offsets bytes is_box runs"
    ),
    "redistribute --json 6 --mesh dp=2,tp=2 --flatten dp,tp --from S(0),S(0) --to R,R --explain --element 4": (
        f"{_TENSOR} {_TRACE} {_PLAN} {{src,dst}}.{_MESH}"
    ),
    "redistribute --json 6 --mesh 2 --from S(0) --to R --backward": " ".join(
        f"backward.{key}" for key in _PLAN.split()
    ),
    "reads --json 9 --from-mesh 2 --from SS(0,2) --to-mesh 3 --to S(0) --explain --element 5": (
        f"{_TENSOR} {_TRACE} {{saved,wanted}}.{{mesh,placements}} counts bytes_needed bytes_read "
        "reads[].{rank,saved_by,chunk_offsets,storage_offsets,dest_offsets,lengths}"
    ),
    "layout --json {stored}/shapes.json --placements train": (
        f"torch tensors {_MESH} placements model_bytes bytes padding_bytes counts imbalance replicated "
        "uneven[].{keys,shape,placements,smallest,largest,empty_ranks} defects[].{keys,calls} "
        "defects[].avoid[].{keys,shape,placements,use,rules,sort_ranks,padded_shape}"
    ),
    "redistribute --json {stored}/shapes.json --mesh 2 --from S(0) --to S(1) --planner graph": (
        "torch tensors {src,dst}.{mesh,placements} model_bytes device devices_per_host planner predicted_time "
        f"lower_bound refusals {_WAY} ways.{{gather,direct,torch,graph}}.{_WAY} "
        "bound.{bytes_received,slow_bytes,peak_memory,time} "
        "{sends,receives,keeps}[][].{key,sender,receiver,offsets,source_offsets,target_offsets,lengths,bytes}"
    ),
    "reads --json {stored}/shapes.json --from train --to serve": (
        "torch tensors defects wanted.mesh counts bytes_needed bytes_read amplification imbalance busiest_file"
    ),
    "op --json matmul 8x6 6x4 --mesh 2 --inputs S(0) --inputs S(0) --backward": (
        "candidates winner collectives bytes_received output follows_torch defects "
        "backward.{gradients,bytes_received,follows_torch,defects}"
    ),
    "defects --json --from 2.11 --to 2.16": "fixed introduced remaining",
    "ckpt verify --json tests/data/checkpoints/damaged/flip-bit": "findings[].{kind,message,key,region,file}",
    "compare --json {stored}/one-rank {stored}/ddp": (
        f"{_COMPARISON} resolution.{{typical,worst,worst_name,unresolved}}"
    ),
    "compare --json {stored}/one-rank {stored}/missing-all-reduce": (
        f"{_COMPARISON} findings[].{{kind,message,name,step,ranks,cause,error,known,phase,module,file,line}}"
    ),
    "conform --json --area layout --cases 30 --world 4": (
        f"torch release device seed notes ended_early {_WORLD} areas.*.{_WORLD} areas.*.{{cases,agree,known,diverged,"
        "refused,classes,defects,matched_but_right,unchecked,skipped,divergences,seconds,not_run} "
        "areas.*.defects.*.{matched,failed}"
    ),
    "run --json --nproc 4 examples/lost_write.py": (
        "findings[].{kind,message,file,line,op,layouts,ranks,known,stack,detail,forward} "
        "checked values_checked unchecked unchecked_lines finished interrupted torch nproc device"
    ),
    "run --json --nproc 4 --max-elements 1 examples/lost_write.py": (
        "unchecked_lines[].{category,reason,file,line,count}"
    ),
}
RECORD_KEYS = (
    "[].{updates,own_gradients,activations,calls,batches,groups} [].values.*.{step,file,key,shape,dtype,sharding}"
)
