from xml.etree import ElementTree

from refshard.grid.wording import describe_results, junit_xml
from refshard.render.grid_page import draw_grid

FAULT = {"ranks": 1, "recompute": 1}
ODD_AXIS = '"<i>\\u001b[2J" = ["", "--x=<script>\\u0007"]'


def test_a_failure_is_told_once_with_its_command(searched):
    lines = describe_results(searched(FAULT))
    assert [line for line in lines if line.startswith("FAIL with")] == [
        "FAIL with ranks[1] (2 ranks), recompute[1] (--recompute):"
    ]
    assert "    refshard compare 2 ranks, --recompute" in lines and lines[-1].startswith("FAIL: 1 failure;")


def test_junit_counts_a_failure_once_and_no_verdict_as_an_error(searched):
    results = searched(FAULT, ({"optimizer": 1}, "no-verdict"))
    suite = ElementTree.fromstring(junit_xml(results, "refshard.toml")).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == (str(len(results.trials)), "1", "1")
    assert suite.find("*/failure").get("message") == "step 1: the gradient differs"


def test_the_users_text_stays_text(searched):
    results = searched({"<i>\x1b[2J": 1}, more=ODD_AXIS)
    page, xml, text = draw_grid(results), junit_xml(results, "a\x1b.toml"), "\n".join(describe_results(results))
    assert "--x=&lt;script&gt;" in page and "<i>" not in page and page.count("<tbody") == len(results.trials)
    assert ElementTree.fromstring(xml).get("failures") == "1"
    assert not {"\x1b", "\x07"} & set(page + xml + text)
