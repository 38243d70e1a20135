"""`refshard examples`, for those who have no clone."""

from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_an_installed_refshard_writes_every_example_where_the_manual_looks(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("examples").status == 0
    assert files_of(tmp_path / "examples") == files_of(EXAMPLES), "after editing an example, run `make setup`"


def test_a_folder_that_exists_is_left_alone(cli, tmp_path):
    (tmp_path / "train.py").write_text("mine")
    result = cli("examples", str(tmp_path))
    assert result.status == 2 and "exists" in result.stderr
    assert files_of(tmp_path) == {"train.py": b"mine"}
