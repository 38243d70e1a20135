"""Exports for transformers: folders, new names and dtypes."""

import io
import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from refshard.dtypes import DTYPES
from refshard.storage.tools.export import parse_size
from tests.storage.samples import BASIC, WRITERS, safetensors_bytes

LIGHTNING = WRITERS / "lightning"
NAMES = "--strip-prefix", "state_dict", "--rename", r"^net\.(\d)=layers.\1"


def test_a_folder_of_shards(cli, tmp_path):
    out, config = tmp_path / "a/b", tmp_path / "mine.json"
    config.write_text("{}")
    options = "--format", "hf", "--max-shard-size", "120", "--config", config, "--json"
    result = cli("ckpt", "export", LIGHTNING, out, *NAMES, *options).json
    index = json.loads((out / "model.safetensors.index.json").read_text())
    first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
    assert index == {
        "metadata": {"total_size": 252},
        "weight_map": {"layers.0.weight": first, "layers.0.bias": second, "layers.2.weight": second},
    }
    assert sorted(os.listdir(out)) == ["config.json", first, second, "model.safetensors.index.json"]
    expected = safetensors_bytes(WRITERS / "lightning.expected.safetensors")
    for key, file in index["weight_map"].items():
        assert safetensors_bytes(out / file)[key] == expected[key.replace("layers", "state_dict.net")]
    assert (result["notes"], result["left_out"]) == ([], []) and "global_step" in result["without_prefix"]
    assert cli("ckpt", "verify", out).status == 0


def test_diff_renames_the_side_that_needs_it(cli, tmp_path):
    cli("ckpt", "export", LIGHTNING, tmp_path / "out", "--format", "hf", *NAMES)
    assert cli("ckpt", "diff", LIGHTNING, tmp_path / "out").status == 1
    for a, b, sides in (
        (LIGHTNING, tmp_path / "out", "A"),
        (tmp_path / "out", LIGHTNING, "B"),
        (LIGHTNING, LIGHTNING, "A and B"),
    ):
        for keys, count in (([], 3), (["--key", "state_dict.*bias"], 1)):
            result = cli("ckpt", "diff", a, b, *NAMES, *keys, "--json").json
            assert (result["equal"], result["equal_keys"], result["renamed"]) == (True, count, sides)


def test_a_prefix_that_would_hide_the_weights_is_pointed_out(cli, tmp_path):
    assert "--strip-prefix 'state_dict.'" in cli("ckpt", "export", LIGHTNING, tmp_path / "a", "--format", "hf").stdout
    assert (
        "--strip-prefix" not in cli("ckpt", "export", WRITERS / "torchtitan", tmp_path / "b", "--format", "hf").stdout
    )
    save_file({"_orig_mod.w": np.ones(2)}, tmp_path / "c.safetensors")
    advice = cli("ckpt", "export", tmp_path / "c.safetensors", tmp_path / "d.safetensors").stdout
    assert r"--rename '_orig_mod\.='" in advice


def test_only_floats_are_cast_and_an_overflow_is_told(cli, tmp_path):
    save_file({"w": np.array([1e5, -np.inf, 1 / 3]), "n": np.array([70_000])}, tmp_path / "in.safetensors")
    result = cli("ckpt", "export", tmp_path / "in.safetensors", tmp_path / "out.safetensors", "--dtype", "torch.half")
    exported = load_file(tmp_path / "out.safetensors")
    assert exported["w"].tolist() == [np.inf, -np.inf, 0.333251953125] and exported["n"].tolist() == [70_000]
    assert "1 value did not fit float16 and became inf, first in w" in result.stdout


def test_sizes():
    sizes = {"5GB": 5 * 10**9, "2GiB": 2**31, " 1.5 mb": 1_500_000, "200K": 200_000, "64": 64, "7B": 7}
    assert {text: parse_size(text) for text in sizes} == sizes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--strip-prefix", "model."], "starts no key. Try 'state_dict.'"),
        (["--rename", "net"], "PATTERN=REPLACEMENT"),
        (["--rename", "*.net=x"], "not a regular expression"),
        (["--rename", r"net=\1"], "not a regular expression"),
        (["--rename", "typo=x"], "matches no key"),
        (["--rename", r"\d="], "would both be named"),
        (["--rename", "best_loss="], "nothing would be left"),
        (["--rename", "best_loss=__metadata__"], "cannot hold"),
        (["--dtype", "int8"], "Choose from bfloat16"),
        (["--max-shard-size", "0"], "like 5GB"),
        (["--max-shard-size", "big"], "like 5GB"),
        (["--config", "absent.json"], "not a file"),
        (["--key", "epoch"], "no tensors"),
        (["--timeout", "nan"], "seconds"),
    ],
)
def test_bad_options_write_nothing(options, words, cli, tmp_path):
    result = cli("ckpt", "export", LIGHTNING, tmp_path / "a/out", "--format", "hf", *options)
    assert (result.status, os.listdir(tmp_path)) == (2, []) and words in result.stderr


@pytest.mark.parametrize("command", [["export", "--format", "hf"], ["reshard", "--mesh", "2", "--placements", "R"]])
def test_progress_is_in_bytes(command, cli, tmp_path, monkeypatch):
    from rich.console import Console

    terminal = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, no_color=True)
    monkeypatch.setattr("refshard.cli.output.console", lambda **_: terminal)
    cli("ckpt", command[0], BASIC, tmp_path / "out", *command[1:])
    assert "1.2/1.2 KiB" in terminal.file.getvalue()


FP8, ONE = np.ones((2, 2), DTYPES["float8_e4m3fn"]), np.full(1, 1 / 3, np.float32)


@pytest.mark.parametrize(
    ("tensors", "flags"),
    [
        ({"a.weight": FP8, "a.weight_scale_inv": ONE}, []),
        ({"a.weight": FP8, "a.weight_scale": ONE}, ["--key", "*weight"]),
        ({"model.a.weight": FP8, "fp8_meta.scales": ONE}, ["--strip-prefix", "model."]),
        ({"a.weight": FP8, "a.s": ONE}, []),
        ({"w": FP8.astype(DTYPES["float8_e5m2"]), "w_s": ONE}, []),
        ({"a.weight": FP8, "a._extra_state": np.ones(9, np.uint8)}, []),
        ({"a.qweight": np.ones((2, 2), np.int32), "a.scales": ONE}, []),
        ({"a.weight": np.ones((2, 2), np.int8), "a.weight_scale": ONE, "a.x_scale": ONE}, ["--key", "a.w*"]),
        ({"a.weight": np.ones((2, 1), np.uint8), "a.weight.absmax": ONE}, []),
    ],
)
def test_a_quantized_tensor_and_its_scale_are_never_cast(tensors, flags, cli, tmp_path):
    save_file(tensors, source := tmp_path / "in.safetensors")
    result = cli("ckpt", "export", source, tmp_path / "out.safetensors", "--dtype", "bfloat16", *flags)
    assert (result.status, os.listdir(tmp_path)) == (2, [source.name]) and "applies no scales" in result.stderr
    assert cli("ckpt", "export", source, tmp_path / "out.safetensors").status == 0
    assert safetensors_bytes(tmp_path / "out.safetensors") == safetensors_bytes(source)


def test_fp8_is_cast_only_where_it_can_have_no_scale(cli, tmp_path):
    for name in ("whole.safetensors", "model-00001-of-00002.safetensors"):
        save_file({"a.weight": FP8, "a.bias": ONE}, tmp_path / name)
    (tmp_path / "config.json").write_text('{"text_config": {"quantization_config": {"quant_method": "fp8"}}}')

    def export(name, *flags):
        return cli("ckpt", "export", tmp_path / name, tmp_path / "out", "--format", "hf", "--dtype", "fp32", *flags)

    assert "may hold its scale" in export("model-00001-of-00002.safetensors").stderr
    assert "--config says" in export("whole.safetensors", "--config", tmp_path).stderr
    assert "set that to float32" in export("whole.safetensors").stdout
    assert load_file(tmp_path / "out/model.safetensors")["a.weight"].tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    "config",
    [
        '{"dtype": "DTYPE", "router_dtype": "float32", "rope": {"dtype": "float32"}}',
        '{"torch_dtype": "DTYPE"}',
        '{"dtype": "DTYPE", "text_config": {"torch_dtype": "DTYPE"}, "decoder": {"model_type": "x", "dtype": "DTYPE"}}',
    ],
)
def test_the_config_names_the_new_dtype(config, cli, tmp_path):
    (tmp_path / "config.json").write_text(given := config.replace("DTYPE", "float16"))
    options = "--format", "hf", "--config", tmp_path / "config.json"
    cli("ckpt", "export", LIGHTNING, tmp_path / "cast", *options, "--dtype", "bf16")
    cli("ckpt", "export", LIGHTNING, tmp_path / "same", *options)
    assert json.loads((tmp_path / "cast/config.json").read_text()) == json.loads(config.replace("DTYPE", "bfloat16"))
    assert (tmp_path / "same/config.json").read_text() == (tmp_path / "config.json").read_text() == given
