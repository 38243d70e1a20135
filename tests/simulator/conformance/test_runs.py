import pytest
from hypothesis import given

from refshard import Layout, Mesh, strategies
from refshard.defects import Failure, LayoutCase, RedistributeCase, get_defect
from refshard.releases import get_release
from refshard_sim.conformance import conform
from refshard_sim.conformance.area import run_case
from refshard_sim.conformance.areas import get_area
from refshard_sim.conformance.check import Check, Side

RELEASE = get_release()


@pytest.mark.parametrize(("area", "cases"), [("layout", 80), ("redistribute", 160), ("cost", 160), ("reads", 40)])
def test_torch_agrees_and_every_class_gets_its_share(area, cases, worlds):
    report = conform([area], cases=cases, worlds=worlds).areas[area]
    assert (report.cases, report.divergences, report.skipped) == (cases, [], None)
    assert min(report.classes.values()) >= 0.05 * cases
    assert set(report.worlds) == {4, 6, 8}
    # An entry that matches where torch is right would hide other faults there.
    for name, tally in report.defects.items():
        assert report.matched_but_right[name] <= max(tally["matched"] // 3, 2), name


def test_a_target_partial_with_no_meaning_for_the_dtype_is_reported_as_not_checked(worlds):
    src, dst = (Layout((2,), Mesh((4, 1)), each) for each in ("R,R", "R,P(band)"))
    check = run_case(get_area("redistribute"), RedistributeCase(src, dst, "float32"), worlds, RELEASE)
    assert not check.mismatches and any("no meaning for the dtype" in each for each in check.unchecked)


@pytest.mark.parametrize(
    ("area", "shape", "mesh", "src", "dst", "dtype"),
    [
        pytest.param("redistribute", (2,), (2, 2), "R,R", "R,P(min)", "float8_e8m0fnu", id="NaN in the input"),
        pytest.param("cost", (1,), (2, 2), "R,SS(0,1)", "P(sum),R", "int64", id="narrowed by a division, then sent"),
        pytest.param("redistribute", (3,), (7,), "R", "P(sum)", "complex64", id="a complex division by 7"),
        pytest.param("redistribute", (40,), (7,), "P(avg)", "R", "complex64", id="a complex average of 7"),
        pytest.param("cost", (7,), (3, 2), "SS(0,2),S(0)", "S(0)[1],S(0)[0]", "float32", id="two readings of one spec"),
    ],
)
def test_rare_cases_raise_no_false_alarm(area, shape, mesh, src, dst, dtype, worlds):
    case = RedistributeCase(Layout(shape, Mesh(mesh), src), Layout(shape, Mesh(mesh), dst), dtype)
    assert not run_case(get_area(area), case, worlds, RELEASE).mismatches


def test_a_complex_average_of_7_equal_terms_is_that_term(worlds):
    case = LayoutCase(Layout((40,), Mesh(7), "P(avg)"), "complex64", scatter=False)
    assert not run_case(get_area("layout"), case, worlds, RELEASE).mismatches


def test_the_json_report_adds_up_and_repeats(cli):
    first, second = (
        cli("conform", "--area", "redistribute", "--cases", 25, "--world", 4, "--seed", 3, "--json") for _ in range(2)
    )
    area = first.json["areas"]["redistribute"]
    assert first.status == 0 and first.json["torch"].startswith("2.")
    assert area["cases"] == area["agree"] + area["known"] == 25 and area["refused"] <= area["agree"]
    assert area["known"] <= sum(tally["failed"] for tally in area["defects"].values())
    assert area | {"seconds": 0} == second.json["areas"]["redistribute"] | {"seconds": 0}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("--area", "redistibute"), "Did you mean 'redistribute'"), (("--cases", 0), "1 to"), (("--world", 65), "64")],
)
def test_bad_options_exit_2(cli, arguments, message):
    result = cli("conform", *arguments)
    assert result.status == 2 and message in result.stderr


@given(
    strategies.meshes(permuted=False, flattened=False).flatmap(
        lambda mesh: strategies.layout_pairs(mesh=mesh, partial=False, strided=False)
    )
)
def test_plain_redistributes_are_never_excused(pair):
    assert get_area("redistribute").defects(RedistributeCase(*pair), RELEASE) == ()


def test_the_ledger_excuses_only_torch_and_only_what_it_names(worlds):
    verdicts = []
    for side, failure, message in [
        (Side.TORCH, Failure.ERROR, "AssertionError: _StridedShard redistribute assumes no flattened transforms"),
        (Side.TORCH, Failure.ERROR, "TypeError: something else"),
        (Side.TORCH, Failure.WRONG_DATA, ""),
        (Side.MODEL, Failure.ERROR, "assumes no flattened transforms"),
    ]:
        check = Check(worlds, 4, RELEASE, [get_defect("merged-strided-steps")])
        check.fail(side, failure, message)
        verdicts.append(check.verdict)
    assert verdicts == ["known", "diverged", "diverged", "diverged"]


@pytest.mark.parametrize(
    ("shape", "flattened", "src", "dst", "dtype"),
    [
        ((7,), (0, 1), "P,P,S(0)", "S(0)[1],S(0)[2],S(0)[0]", "float32"),
        ((8,), (0, 1, 2), "S(0),S(0),S(0)", "R,R,R", "bfloat16"),
        ((8, 3), (1, 2), "R,P(avg),P(sum)", "R,S(0),S(0)", "int64"),
    ],
)
def test_merged_collectives_are_the_ones_torch_issues(worlds, shape, flattened, src, dst, dtype):
    mesh = Mesh((2, 2, 2)).flatten(*flattened)
    check = run_case(
        get_area("redistribute"),
        RedistributeCase(Layout(shape, mesh, src), Layout(shape, mesh, dst), dtype),
        worlds,
        RELEASE,
    )
    assert (check.mismatches, check.refused, check.unchecked) == ([], False, set())
