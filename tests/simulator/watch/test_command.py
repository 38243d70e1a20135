"""`refshard run` from the command line."""

import pytest


def test_json_keeps_the_scripts_output_apart_and_passes_its_arguments(cli, script, tmp_path):
    (tmp_path / "neighbour.py").write_text("GREETING = 'hello'")
    path = script("""
        import atexit, neighbour
        unclosed = open(f"{__file__}.{rank}", "w")
        unclosed.write("kept")
        atexit.register(print, neighbour.GREETING, __name__, os.environ["LOCAL_RANK"], sys.argv[1:], end="")
        (spread(torch.ones(5), Shard(0)) * 2).full_tensor()
        sys.exit(0)
    """)
    result = cli("run", "--nproc", 2, "--json", path, "--json", "--nproc", "a b")
    assert result.status == 0
    assert result.json["findings"] == [] and result.json["finished"] and result.json["unchecked"] == {}
    assert result.json["checked"] == {"op": 1, "redistribute": 1, "collective": 1}
    assert sorted(result.stderr.splitlines()) == [f"hello __main__ {r} ['--json', '--nproc', 'a b']" for r in (0, 1)]
    assert (tmp_path / "script.py.1").read_text() == "kept"


def test_a_finding_gives_the_line_the_op_the_layouts_and_the_ranks(cli, script):
    path = script("x = DTensor.from_local(torch.ones(2) * (rank == 1), mesh)\n")
    (finding,) = cli("run", "--json", path).json["findings"]
    assert finding["message"].startswith(f"{path}:{finding['line']}: from_local: replicas differ")
    assert (finding["op"], finding["layouts"], finding["ranks"]) == ("from_local", ["[2] R on mesh 4"], [1])
    result = cli("run", path)
    assert result.status == 1 and "    x = DTensor.from_local(" in result.stdout and "1 finding on 4" in result.stdout


@pytest.mark.parametrize(
    ("text", "phrase"),
    [("def broken(:", "SyntaxError"), ("raise SystemExit('no data')", "no data"), ("__import__('os')._exit(3)", "3")],
)
def test_a_script_that_fails_never_exits_0(cli, tmp_path, text, phrase):
    (tmp_path / "fails.py").write_text(text)
    result = cli("run", "--nproc", 1, "--json", tmp_path / "fails.py")
    assert result.status == 1 and phrase in result.json["findings"][0]["message"]


def test_a_scripts_error_cannot_drive_the_terminal(cli, tmp_path):
    (tmp_path / "fails.py").write_text("raise ValueError('\\x1b[2J[bold]')")
    result = cli("run", "--nproc", 1, tmp_path / "fails.py")
    assert "\\x1b[2J[bold]" in result.stdout and "\x1b" not in result.stdout


def test_a_module_runs_and_checking_nothing_is_said(cli, tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text("print(__name__)")
    monkeypatch.chdir(tmp_path)
    result = cli("run", "--nproc", 1, "-m", "job")
    assert result.status == 0 and result.stdout.startswith("__main__\n") and "Nothing was checked" in result.stdout


@pytest.mark.parametrize(
    "arguments",
    [["missing.py"], ["--nproc", 65, __file__], ["--timeout", 0, __file__], ["--max-elements", -1, __file__]],
)
def test_bad_input_exits_2(cli, arguments):
    result = cli("run", *arguments)
    assert result.status == 2 and result.stderr.startswith("refshard: ")
