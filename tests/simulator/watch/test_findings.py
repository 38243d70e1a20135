"""Mistakes in a script, and faults planted in torch, are found at their line. Right scripts give nothing."""

import pytest
import torch

FSDP_STEP = """
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as fsdp
    {}
    model = fully_shard(torch.nn.Linear(3, 5), mesh=mesh)
    loss = model(torch.randn(2, 3) + rank).square().sum(){}
    loss.backward(){}
"""

MISTAKES = {
    "replicas that differ": """
        x = DTensor.from_local(torch.ones(2) * rank, mesh, [Replicate()])  # <- replicas-differ
    """,
    "replicas made in different branches": """
        if rank:
            x = DTensor.from_local(torch.ones(2), mesh)
        else:
            x = DTensor.from_local(torch.zeros(2), mesh)
        x + 1  # <- replicas-differ
    """,
    "a replica changed on one rank": """
        x = spread(torch.ones(2), Replicate())
        if rank == 0:
            x.to_local().add_(1)
        y = x * 2  # <- replicas-differ
    """,
    "a Partial read on one rank": """
        loss = spread(torch.ones(8), Shard(0)).sum()
        if rank == 0:
            print(loss.item())  # <- partial-read
        (loss * 2).full_tensor()
    """,
    "a norm read unreduced": """
        print(float(spread(torch.arange(8.0), Shard(0)).norm()))  # <- partial-read
    """,
    "a Partial's term printed": """
        loss = spread(torch.ones(8), Shard(0)).sum().to_local()  # <- partial-read
        print(loss / 8)
    """,
    "a write that nothing sees": """
        x = spread(torch.ones(8), Shard(0))
        x[:3].zero_()  # <- lost-write
    """,
    "a view that misses a write": """
        x = spread(torch.ones(8), Shard(0))
        head = x[:3]
        x.add_(1)  # <- stale-view
        head.sum()
    """,
    "an exit status on one rank": """
        sys.exit(3 if rank == 2 else 0)  # <- exit
    """,
    "an error that strands the others": """
        assert rank != 2, "not this rank"  # <- error
        dist.barrier()
    """,
    "a fault just before os._exit": """
        x = spread(torch.ones(2), Replicate())
        x.to_local().add_(rank)
        x + 1  # <- replicas-differ
        os._exit(0)
    """,
    "a crash": """
        dist.barrier() if rank else os.abort()  # <- crash
    """,
    "only the first of two": """
        x = spread(torch.ones(8), Shard(0)).sum()
        time.sleep(0.3 * rank)
        x.item()  # <- partial-read
        raise ValueError
    """,
    "a wrong rule for an op": """
        x = spread(torch.randn(8, 4), Shard(0))
        from torch.distributed.tensor.experimental import register_sharding
        # Where torch has a rule of this newer kind, it passes over a registered one.
        newer_rules = getattr(DTensor._op_dispatcher.sharding_propagator, "op_single_dim_strategy_funcs", {})
        newer_rules.pop(torch.ops.aten._softmax.default, None)
        register_sharding(torch.ops.aten._softmax.default)(lambda *_: [([Shard(0)], [Shard(0), None, None])])
        x.softmax(1)
        x.softmax(0)  # <- wrong-value
    """,
    "a wrong gather in FSDP": FSDP_STEP.format(
        "gather = fsdp._get_param_all_gather_inputs\n    "
        "fsdp._get_param_all_gather_inputs = lambda params: [[t * (rank != 1) for t in ts] for ts in gather(params)]",
        "  # <- wrong-value",
        "",
    ),
    "a wrong divisor in FSDP": FSDP_STEP.format(
        "fsdp._div_if_needed = lambda tensor, _: tensor.div_(3)",
        "",
        "  # <- wrong-value",
    ),
}

RIGHT = {
    "ops that only some ranks run": """
        x = spread(torch.arange(8.0), Shard(0))
        def doubled(tensor):
            return tensor * 2
        for step in range(3):
            if rank == 0:
                doubled(x + 5).to_local()
            x = doubled(x)
        pair = init_device_mesh("cpu", (2,))
        (spread(torch.ones(4), Shard(0), mesh=pair) + 1).to_local()
    """,
    "tensors dealt out among ranks": """
        weights = [spread(torch.full((2,), float(i)), Replicate()) for i in range(4)]
        weights[rank] * 2
        weights[0] * 2
    """,
    "uninitialised and random values": """
        import torch.distributed.tensor as dtensor
        torch.manual_seed(rank)
        for _ in range(20):
            junk = [torch.randn(64) for _ in range(8)]
            del junk
            x = dtensor.empty(64, device_mesh=mesh, placements=[Replicate()])
            x[:2].fill_(1)
            torch.empty_like(x + 1).full_tensor()
        weight = torch.nn.Parameter(torch.randn_like(spread(torch.ones(4), Replicate())))
        with torch.no_grad():
            weight.copy_(spread(torch.ones(4), Replicate()))
        F.dropout(spread(torch.ones(8), Shard(0)) * weight.sum()).sum().backward()
    """,
    "a Partial's term that the script reduces": """
        total = spread(torch.ones(8), Shard(0)).sum()
        term = total.to_local() * 2
        print(term)
        dist.all_reduce(term)
        print(term.item(), DTensor.from_local(total.to_local() / 2, mesh, [Partial()]).full_tensor().item())
    """,
    "a copy that is written and used as a copy": """
        head = spread(torch.ones(8), Shard(0))[:3]
        head.mul_(2)
        head.full_tensor()
        x = spread(torch.ones(8, 4), Shard(0))
        x[:, :2].zero_()
        x.full_tensor()
    """,
    "ties, infinities and cancelling terms": """
        x = spread(torch.tensor([1.0, 7, 7, 2, 7, 0, 7, 7]), Shard(0))
        x.argmax(), x.topk(3), x.sort(), x.max(0), (x / 0 - x / 0).sum().full_tensor(), x * float("nan")
        terms = torch.randn(4, 4096) * 1000
        terms[3] = torch.randn(4096) - terms[:3].sum(0)
        for dtype in (torch.float32, torch.bfloat16):
            p = DTensor.from_local(terms[rank].to(dtype), mesh, [Partial()])
            p.relu(), p > 0, p.long(), p.softmax(0), p * 3, p.sum(), p == p.redistribute(placements=[Replicate()])
    """,
    "a fused loss": """
        from torch.distributed.tensor.parallel import loss_parallel
        logits = spread(torch.randn(6, 10), Shard(1)).requires_grad_()
        with loss_parallel():
            F.cross_entropy(logits, torch.randint(10, (6,))).backward()
    """,
    "FSDP's freed storage, accumulation and a checkpoint": """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard
        with torch.device("meta"):
            model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 2))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        for layer in model.to_empty(device="cpu"):
            layer.reset_parameters()
        for sync in (False, True, True):
            model.set_requires_gradient_sync(sync)
            model(torch.randn(2, 3) + rank).sum().backward()
        for foreach, fused in ((True, None), (None, True)):
            torch.optim.AdamW(model.parameters(), foreach=foreach, fused=fused).step()
        dcp.save(model.state_dict(), checkpoint_id=__file__ + ".ckpt")
        dcp.load(model.state_dict(), checkpoint_id=__file__ + ".ckpt")
    """,
    "data loader workers, compile and inference mode": """
        x = spread(torch.ones(8, 2), Shard(0))
        for batch in torch.utils.data.DataLoader(torch.arange(2.0), num_workers=1, multiprocessing_context="fork"):
            torch.compile(lambda x: x.sin() * 2, fullgraph=True)(x)
        with torch.inference_mode():
            F.linear(x + 1, spread(torch.ones(3, 2), Replicate())).full_tensor()
    """,
}
# The right scripts that a release of torch itself gets wrong, so that a finding is due.
WRONG_IN_TORCH = {
    ("2.7", "ties, infinities and cancelling terms"): "it lacks argmax, and casts each term of a Partial to an integer",
    ("2.11", "ties, infinities and cancelling terms"): "its argmax raises in Gloo's all-gather",
    ("2.7", "FSDP's freed storage, accumulation and a checkpoint"): "FSDP2 on its Gloo sums gradients, not averages",
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_found_at_its_line(name, watch):
    assert watch(MISTAKES[name]).findings


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_script_gives_no_finding(name, watch):
    if reason := WRONG_IN_TORCH.get((".".join(torch.__version__.split(".")[:2]), name)):
        pytest.skip(reason)
    report = watch(RIGHT[name])
    assert report.checked["op"]


def test_a_finding_in_backward_gives_the_forward_line(watch):
    (finding,) = watch("""
        x = spread(torch.ones(2), Replicate()).requires_grad_()
        local = x.to_local()
        (local * rank).sum().backward()  # <- replicas-differ
    """).findings
    assert finding.to_json()["forward"]["line"] == finding.line - 1 and "grad_placements" in finding.message


def test_replicas_that_random_numbers_part_name_the_op(watch):
    (finding,) = watch("""
        torch.manual_seed(rank)
        noise = torch.rand_like(spread(torch.ones(8), Replicate()))
        noise + 1  # <- replicas-differ
    """).findings
    assert f"aten.rand_like.default at {finding.file}:{finding.line - 1}" in finding.message


@pytest.mark.parametrize(("dtype", "factor"), [("bfloat16", 1.25), ("float32", 1.0002)])
def test_tolerances_still_catch_one_term_that_is_a_little_off(dtype, factor, watch):
    watch(f"""
        a, b = (spread(torch.randn(64, 64).to(torch.{dtype}), Shard(dim)) for dim in (1, 0))
        a @ b
        library = torch.library.Library("aten", "IMPL")
        library.impl("mm", lambda a, b: (a[:, :, None] * b).sum(1) * ({factor} if rank == 1 else 1), "CPU")
        a @ b  # <- wrong-value
    """)


def test_keep_going_lists_each_place_once(watch):
    report = watch(
        """
        for _ in range(3):
            spread(torch.ones(8), Shard(0)).sum().item()  # <- partial-read
            DTensor.from_local(torch.ones(2) * rank, mesh)  # <- replicas-differ
        """,
        keep_going=True,
    )
    assert report.finished


def test_a_rank_that_runs_far_ahead_alone_is_not_held_up(watch, monkeypatch):
    monkeypatch.setattr("refshard_sim.watch.run.supervisor._MOST_BACKLOG_BYTES", 2**20)
    report = watch("""
        x = spread(torch.ones(2**14), Replicate())
        for _ in range(50 * (rank == 0)):
            x * 2
        dist.barrier()
        for _ in range(50):
            time.sleep(0.002 * rank)
            x = x + 1
    """)
    assert report.checked["op"] == 50 and report.unchecked == {("op", "not run by every rank of its mesh"): 50}


def test_large_tensors_are_counted_and_their_shapes_still_checked(watch):
    report = watch(
        """
        spread(torch.ones(100), Shard(0)) + 1
        spread(torch.ones(10), Shard(0)) + 1
        DTensor.from_local(torch.ones(25 + rank), mesh, [Shard(0)])  # <- metadata-differs
        """,
        max_elements=10,
    )
    assert report.checked["op"] == 1 and report.unchecked == {("op", "more than 10 elements"): 1}
