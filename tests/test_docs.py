"""The README and the manual: examples run, links lead somewhere, and pictures are up to date."""

import re
import shutil

import pytest

from tests.pages import ROOT, check_examples, prose

PAGES = [str(page.relative_to(ROOT)) for page in [ROOT / "README.md", *sorted(ROOT.glob("notes/**/*.md"))]]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """A working directory with copies of examples/ and tests/data/, and an 80-column plain terminal."""
    for folder in ("examples", "tests/data"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, scratch):
    check_examples((ROOT / page).read_text(encoding="utf-8"), str(ROOT / page))


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    text = re.sub(r"`[^`\n]*`", "", prose((ROOT / page).read_text(encoding="utf-8")))
    targets = [target.partition("#")[0] for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target]
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []


@pytest.mark.parametrize(
    "page",
    [
        "```python\nassert 1 == 2\n```",
        "```python\nx = 1\n```\n```pycon\n>>> x\n2\n```",
        "```console\n$ refshard layout 5 --mesh 4 \\\n    --placements 'S(0)'\n6 float32 as ...\n```",
        "```console\n$ refshard layout 5 --mesh 4 --placements 'S(1)'\n```",
    ],
)
def test_a_wrong_example_fails(page):
    with pytest.raises(AssertionError):
        check_examples(page, "page.md")
