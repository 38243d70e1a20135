"""A Llama trained under FSDP2 over tensor parallelism is exported in one command, and transformers loads it."""

import shutil

import pytest

torch = pytest.importorskip("torch")
ranks = pytest.importorskip("refshard_sim.ranks")
transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_hidden_layers": 1}
TOKENS = [[1, 5, 9, 2, 36, 7]]


def train_and_save(path):
    """Returns the sharded model's logits, and its whole weights."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    model, mesh = LlamaForCausalLM(LlamaConfig(**SIZES)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {f"*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    for layer in model.model.layers:
        fully_shard(parallelize_module(layer, mesh["tp"], plan), mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    optimizer, tokens = torch.optim.AdamW(model.parameters(), lr=0.05, foreach=False), torch.tensor(TOKENS)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    weights, optimizer_state = get_state_dict(model, optimizer)
    assert len(weights["model.layers.0.mlp.up_proj.weight"].placements) == 2
    dcp.save({"app": {"model": weights, "optim": optimizer_state}}, checkpoint_id=path)
    whole = {key: weight.full_tensor() for key, weight in weights.items()}
    with torch.no_grad():
        return model(tokens).logits, whole


def test_from_pretrained_gives_the_same_logits(cli, tmp_path):
    from safetensors.torch import load_file

    logits, weights = ranks.shared_pool(4).run(train_and_save, str(tmp_path / "saved"), timeout=600).unwrap()[0]
    transformers.LlamaConfig(**SIZES, dtype="float32").save_pretrained(tmp_path)
    options = "--format", "hf", "--strip-prefix", "app.model.", "--config", tmp_path / "config.json"
    result = cli("ckpt", "export", tmp_path / "saved", tmp_path / "out", *options, "--max-shard-size", "5KB", "--json")
    assert (result.json["tensors"], len(result.json["files"])) == (12, 4)

    model, report = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and all(torch.equal(weights[k], w) for k, w in model.state_dict().items())
    torch.testing.assert_close(model(torch.tensor(TOKENS)).logits, logits)

    cli("ckpt", "export", tmp_path / "saved", tmp_path / "half", *options, "--dtype", "bf16")
    half = load_file(tmp_path / "half/model.safetensors")
    assert all(torch.equal(half[key].view(torch.int16), w.bfloat16().view(torch.int16)) for key, w in weights.items())
    assert transformers.LlamaForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16

    # With both a whole file and an index of shards, the two read the same one.
    shutil.copy(tmp_path / "half/model.safetensors", tmp_path / "out")
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out").lm_head.weight
    assert torch.equal(loaded, half["lm_head.weight"].float())
    assert cli("ckpt", "diff", tmp_path / "out", tmp_path / "half").status == 0
