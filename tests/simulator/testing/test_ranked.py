"""`@ranks` as a user meets it: one pytest run of a file of their tests, whose results are read here."""

import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from refshard.errors import InputError
from refshard_sim.testing import ranks

SUITE = Path(__file__).parents[2] / "data/watch/ranks_suite.py"


def run_suite(directory, *options):
    """Each test's status and report, by name."""
    shutil.copy(SUITE, directory / "test_suite.py")
    command = [sys.executable, "-m", "pytest", "--junitxml=out.xml", "-o", "junit_logging=system-out", *options]
    subprocess.run(command, cwd=directory, capture_output=True, timeout=600)
    results = {}
    for case in ElementTree.parse(directory / "out.xml").iter("testcase"):
        verdicts = [each.get("type") or each.tag for each in case if each.tag != "system-out"]
        status = verdicts[0].removeprefix("pytest.") if verdicts else "passed"
        results[case.get("name").partition("[<")[0]] = status, "".join(case.itertext())
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("suite"), "--import-mode=importlib")


def test_each_test_gets_its_verdict(results):
    by_status = {}
    for name, (status, _) in results.items():
        by_status.setdefault(status, set()).add(name.removeprefix("test_"))
    assert by_status == {
        "passed": {
            *("arguments[1]", "arguments[2]", "after_the_hang", "nothing_leaks"),
            *("given", "under_another_decorator", "method"),
        },
        "failure": {
            *("one_rank_fails", "all_fail_alike", "hangs", "exits", "skips_on_one_rank_and_fails_on_the_other"),
            *("unexpected_error", "shrinks", "runner_fixture", "unpicklable_argument", "case"),
        },
        "skip": {"skips_on_one_rank"},
        "xfail": {"calls_xfail", "expected_error"},
    }


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("one_rank_fails", [">       assert doubled == 0", "rank 1 raised AssertionError: assert 2 == 0"]),
        ("one_rank_fails", ["rank 0 stranded", "[rank 1] hello from 1"]),
        ("all_fail_alike", ["ranks 0, 1 raised", "At index 2 diff: 7 != 2"]),
        ("hangs", ["rank 0 hung", "in barrier", "rank 1 hung", "time.sleep(600)"]),
        ("shrinks", ["number=17", "rank 1 raised"]),
        ("runner_fixture", ["'capsys' works only in pytest's own process"]),
        ("unpicklable_argument", ["'stream' cannot be pickled"]),
        ("case", ["rank 1 raised AssertionError: 3 != 2"]),
    ],
)
def test_a_failure_explains_itself(results, name, phrases):
    report = results[f"test_{name}"][1]
    assert all(phrase in report for phrase in phrases), report


def test_equal_failures_are_shown_once(results):
    assert results["test_all_fail_alike"][1].count("assert [0, 1, 7] == [0, 1, 2]") == 1


@pytest.mark.long
def test_it_works_under_xdist(tmp_path):
    pytest.importorskip("xdist")
    results = run_suite(tmp_path, "-n", "2", "-k", "test_arguments or test_one_rank_fails")
    assert sorted(status for status, _ in results.values()) == ["failure", "passed", "passed"]


def test_the_plugin_is_registered_and_loads_no_torch(tmp_path):
    (tmp_path / "test_plain.py").write_text(
        "import sys\n"
        "def test_plain(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('refshard')\n"
        "    assert not {'torch', 'multiprocess'} & set(sys.modules)\n"
    )
    run = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in run.stdout, run.stdout


SCRIPT = """
import threading
from statistics import stdev
from refshard_sim.testing import ranks

real = threading.local()  # Not picklable, and named like an attribute that the body reads.

def is_even(n): return n == 0 or is_odd(n - 1)
def is_odd(n): return n > 0 and is_even(n - 1)
def fresh(): return Stack()

class Stack(list):
    def __init__(self): super().__init__([1, 3, 5])
    def again(self): return fresh()

@ranks(2)
def body():
    print(body.__name__, is_even(7), stdev(Stack().again()).real)

body()
body()
"""


def test_a_script_sends_its_own_functions_and_classes_however_they_refer_to_each_other(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "[ranks 0, 1] body False 2.0\n" * 2, "")


def test_a_body_can_close_over_a_local_class():
    class Stack(list):
        def __init__(self):
            super().__init__([Path("a")])

    @ranks(2)
    def body():
        assert Stack() == [Path("a")]

    body()


def generator_test():
    yield


@pytest.mark.parametrize(
    "misuse",
    [lambda: ranks(0), lambda: ranks(print), lambda: ranks(2, timeout=0), lambda: ranks(2)(generator_test)],
)
def test_misuse_is_refused(misuse):
    with pytest.raises(InputError):
        misuse()
