"""The format of a record: what opens, what is refused, and what is never run."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from refshard.dtypes import DTYPES, same_bits
from refshard.errors import InputError
from refshard.training import compare_records
from refshard.training.records.reader import Record
from tests.training.records import drawn, write_record

KEPT = Path(__file__).parents[1] / "data/records"


@pytest.fixture
def pair(tmp_path):
    tensors = {"weight": (drawn(0, 4, 3), drawn(1, 4, 3))}
    return write_record(tmp_path / "one", [tensors]), write_record(tmp_path / "two", [tensors] * 2, steps=3)


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16", "float8_e4m3fn", "complex64", "int64", "bool"])
def test_every_dtype_comes_back_bit_for_bit(tmp_path, dtype):
    values = (drawn(0, 2, 3) * 4).astype(DTYPES[dtype])
    record = Record(write_record(tmp_path, [{"weight": (values, values)}], steps=0))
    assert same_bits(record.load(0, record.start[0].values["weight"]), values)


def test_version_1_records_of_a_real_job_are_judged_without_torch():
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "from refshard.cli.main import main; main(['compare', *sys.argv[1:], '--json'])"
    )
    done = subprocess.run([sys.executable, "-c", program, KEPT / "one", KEPT / "two"], capture_output=True, text=True)
    [finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["name"], finding["cause"]) == (1, "blocks.0.norm.weight", "summed")


def test_a_killed_job_leaves_the_steps_that_every_rank_wrote(pair):
    (pair[1] / "rank-00001/step-0002.json").rename(pair[1] / "rank-00001/step-0002.part")
    comparison = compare_records(*pair)
    assert (comparison.exit_status, comparison.steps) == (2, 1) and "pass --steps 1" in comparison.inconclusive
    assert compare_records(*pair, steps=1).exit_status == 0


def test_records_that_do_not_say_how_they_ended_must_be_equally_long(cli, pair):
    for header in (*pair[0].glob("*/header.json"), *pair[1].glob("*/header.json")):
        edit(header, lambda fields: fields.pop("steps_asked"))
    assert cli("compare", *pair).status == 2
    assert cli("compare", *pair, "--steps", "2").status == 0


def test_a_job_killed_in_its_first_step_is_no_pass(pair):
    (pair[1] / "rank-00000/step-0001.json").unlink()
    assert compare_records(*pair).exit_status == 2


def test_fields_of_a_later_release_are_passed_over(pair):
    edit(pair[1] / "rank-00000/step-0001.json", lambda step: step.update(later=1))
    assert compare_records(*pair).exit_status == 0


def set_stored(**fields):
    return lambda step: step["values"]["weight"].update(fields)


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("header.json", lambda header: header.update(version=2), "version 2"),
        ("header.json", lambda header: header.update(world_size=10**9), "limit"),
        ("header.json", lambda header: header.update(world_size=3), "lacks 1 rank of 3"),
        ("header.json", lambda header: header.pop("format"), "not a record's header"),
        ("step-0001.json", set_stored(file="../../x"), "where a count belongs"),
        ("step-0001.json", set_stored(key="absent"), "cannot be read"),
        ("step-0001.json", set_stored(dtype="__import__('os')"), "dtype"),
        ("step-0001.json", set_stored(sharding={"shape": [4, 3], "span": [5, 17]}), "shape"),
        ("step-0001.json", set_stored(sharding={"shape": [4, 3], "span": [5]}), "shape"),
        ("step-0000.json", set_stored(sharding={"shape": [10**7] * 2, "span": [0, 12]}), "larger than"),
        ("step-0001.json", lambda step: step["values"]["weight"].pop("shape"), "damaged"),
    ],
)
def test_a_damaged_record_is_refused(pair, file, change, words):
    edit(pair[1] / "rank-00000" / file, change)
    with pytest.raises(InputError, match=words):
        compare_records(*pair)


@pytest.mark.parametrize("contents", [b"", b"[" * 100_000, b"\x80\x04cos\nsystem\n."])
@pytest.mark.parametrize("pattern", ["step-0001.json", "step-0001-*.safetensors"])
def test_a_file_of_another_kind_is_refused(pair, pattern, contents):
    next((pair[1] / "rank-00000").glob(pattern)).write_bytes(contents)
    with pytest.raises(InputError, match="damaged"):
        compare_records(*pair)


def test_options_may_follow_the_folders_in_either_order(cli, pair):
    document = cli("compare", *pair[::-1], "--json").json
    assert (document["compared"], document["uncompared"], document["nproc"]) == (["weight"], [], 2)
    assert document["noise"] == "assumed"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["one"], "two records"), (["one", "two", "--same-data"], "--same-data is for"), (["one", "."], "not the record")],
)
def test_bad_arguments_for_records_exit_2(cli, pair, monkeypatch, arguments, words):
    monkeypatch.chdir(pair[0].parent)
    result = cli("compare", *arguments)
    assert result.status == 2 and words in result.stderr


def test_names_stay_text_in_the_terminal_and_the_page(cli, tmp_path):
    name = "<script>alert(1)</script>\x1b[2J.weight"
    one = write_record(tmp_path / "one", [{name: (drawn(0, 4), drawn(1, 4))}])
    two = write_record(tmp_path / "two", [{name: (drawn(0, 4), np.full(4, np.nan, np.float32))}])
    result = cli("compare", one, two, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert result.status == 1 and "\x1b" not in result.stdout + page and "<script" not in page
    assert '<div class="row wrong first"><span class="name">weight</span><span>gradient' in page
    assert cli("compare", one, two, "--json").json["findings"][0]["cause"] == "not-finite"


def test_reading_records_and_checkpoints_loads_narrow_floats_only_for_one_that_has_them():
    code = "import sys, refshard.storage, refshard.training; sys.exit('ml_dtypes' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
