import pytest

from refshard.errors import InputError
from refshard.grid.settings import AxisChoice, Resuming

SMALL = 'script = "a.py"\n[axes]\nranks = [{}, { nproc = 2 }]\n'


def test_choices_add_up_in_the_order_of_the_axes(grid_of):
    grid = grid_of("resume = [{}, { resume = { args = \"--load 'a b'\", nproc = 3 } }]")
    merged = AxisChoice(("--tp", "2", "--accum", "4", "--fused"), 4, {"OFFLOAD": "1"}, Resuming(("--load", "a b"), 3))
    assert grid.merged((2, 1, 0, 1, 2, 1)) == merged


@pytest.mark.parametrize("saved", ["\ufeff" + SMALL, SMALL.replace("\n", "\r\n"), "version = 1\n" + SMALL.rstrip()])
def test_a_file_as_people_save_it(grid_of, saved):
    assert grid_of(whole=saved.encode()) == grid_of(whole=SMALL.encode())


@pytest.mark.parametrize("choice", ["2", '"fused"', '"--fused"', '[2, "fused"]'])
def test_a_choice_is_named_by_its_index_its_name_or_itself(grid_of, choice):
    grid = grid_of(f"[[exclude]]\nranks = {{ nproc = 2 }}\noptimizer = {choice}")
    assert grid.excluded == ({0: {1}, 4: {2}},)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('scrpit = "a.py"', "Did you mean 'script'"),
        (SMALL + "tp = [{}, { nprocs = 2 }]", "Did you mean 'nproc'"),
        (SMALL + "[[exclude]]\nrank = 1", "Did you mean 'ranks'"),
        (SMALL + "steps = 3", "move it above"),
        ("version = 2\n" + SMALL, "version"),
        ('command = "torchrun a.py"\n' + SMALL, "either"),
        ('script = "a.py"', "nothing to compare"),
        (SMALL + 'a = ["", "--x \'y"]', "no closing quotation"),
        (SMALL + 'a = ["", "-x", " -x"]', r"a\[2\] repeats a\[1\]"),
        (SMALL + "a = [{ resume = true }, {}]", "first choice is the reference"),
        (SMALL + "a = [{}, { nproc = 4 }]", "both set nproc"),
        (SMALL + "a = [{}, { nproc = 0 }]", "from 1 up"),
        (SMALL + "[[exclude]]\nranks = 0", "excludes the reference"),
        (SMALL + "[[exclude]]\nranks = 2", "no choice of ranks"),
        (SMALL + "[[accept]]\nchoices = { ranks = 1 }", "`reason`"),
        (SMALL + "".join(f'a{at} = ["", "-{at}"]\n' for at in range(32)), "limits are 32 and 128"),
        (SMALL + "a = " + "[" * 5000, "Cannot read"),
        ("script = a.py", "not TOML"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named(grid_of, text, words):
    with pytest.raises(InputError, match=words):
        grid_of(whole=text.encode())


def test_another_encoding_is_named(grid_of):
    with pytest.raises(InputError, match="not UTF-8"):
        grid_of(whole=SMALL.encode("utf-16"))
