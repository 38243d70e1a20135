import json

import pytest

import refshard as rs
from tests.differential.models import llama
from tests.storage import servers

KERNEL = "someone/kernel"
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": llama.VOCABULARY,
    "hidden_size": llama.WIDTH,
    "intermediate_size": llama.HIDDEN,
    "num_hidden_layers": llama.LAYERS,
    "num_attention_heads": 2,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The paths asked of a Hub on loopback, which has the config of `owner/model` and nothing else."""
    asked, config = [], json.dumps(CONFIG | {"attn_implementation": KERNEL}).encode()

    def answer(request):
        asked.append(request.path)
        is_config = request.name.startswith("owner/model/") and request.name.endswith("/config.json")
        return request.reply(200, config, ETag='"1"', X_Repo_Commit="c" * 40) if is_config else request.reply(404)

    servers.allow_only_loopback(monkeypatch)
    for name, value in servers.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with servers.serving(servers.Web, intercept=answer) as server:
        servers.point_hub_at(f"http://127.0.0.1:{server.port}", monkeypatch)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield asked


@pytest.fixture
def shapes(cli, tmp_path, hub):
    def run(*flags, **changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        return cli("shapes", tmp_path, *flags)

    return run


def test_a_config_gives_the_models_shapes(shapes):
    expected = rs.read_model(llama.build_llama("meta"))
    assert rs.read_model(shapes().json) == rs.read_model(shapes(architectures=None).json) == expected
    assert set(rs.read_model(shapes(tie_word_embeddings=True).json)) == set(expected) - {"lm_head.weight"}
    assert dict(rs.read_model(shapes("--key", "lm_*", "--dtype", "fp32").json)) == {
        "lm_head.weight": ((22, 8), "float32")
    }


@pytest.mark.parametrize("change", [{"model_type": "unheard_of"}, {"model_type": None}, {"hidden_size": -8}])
def test_a_config_that_transformers_cannot_build_exits_2(shapes, change):
    result = shapes(**change)
    assert result.status == 2 and "transformers cannot build" in result.stderr


@pytest.mark.parametrize(
    "change",
    [
        {"attn_implementation": KERNEL},
        {"attn_implementation": "flash_attention_2"},
        {"attn_implementation": {"": KERNEL}},
        {"_attn_implementation": KERNEL, "_attn_implementation_internal": KERNEL},
        {"experts_implementation": KERNEL},
        {"auto_map": {"AutoConfig": "someone/code--file.Config", "AutoModelForCausalLM": "file.Model"}},
        {"configuration_files": ["config.1.0.0.json"]},
        {"quantization_config": {"quant_method": "mxfp4"}},
        {"architectures": ["FSDPLlamaForCausalLM"]},
        {"architectures": ["Unheard", "LlamaForCausalLM"]},
    ],
)
def test_nothing_that_a_config_names_is_fetched_or_run(shapes, hub, change, tmp_path):
    (tmp_path / "file.py").write_text("raise SystemExit(7)")
    result = shapes(**change)
    assert (result.status, result.stderr, hub) == (0, "", []) and result.json == shapes().json


def test_nor_what_the_config_of_a_part_names(shapes, hub):
    text = CONFIG | {"attn_implementation": KERNEL}
    vision = {"model_type": "clip_vision_model", "num_hidden_layers": 1, "attn_implementation": "flash_attention_2"}
    result = shapes(model_type="llava", architectures=None, text_config=text, vision_config=vision)
    assert (result.status, hub) == (0, []) and "vision_tower" in result.stdout
    result = shapes(model_type="detr", architectures=None, backbone="someone/backbone", use_timm_backbone=False)
    assert (result.status, hub) == (2, []) and "nothing that a config names is fetched" in result.stderr


def test_of_a_name_on_the_hub_only_the_config_is_fetched(shapes, hub, cli):
    result = cli("shapes", "owner/model")
    assert result.json == shapes().json
    assert hub and all("owner/model" in path for path in hub)


@pytest.mark.parametrize(
    ("name", "head", "warned"),
    [
        ("FSDPLlamaForSequenceClassification", "score.weight", False),
        ("MyOwnForSequenceClassification", "score.weight", True),
        ("LLaMAForCausalLM", "lm_head.weight", True),
        ("pipeline", "lm_head.weight", True),
        ("Trainer", "lm_head.weight", True),
    ],
)
def test_an_unknown_architecture_of_a_known_type(shapes, name, head, warned):
    result = shapes(architectures=[name])
    assert head in rs.read_model(result.json) and (f"no architecture {name!r}" in result.stderr) == warned
