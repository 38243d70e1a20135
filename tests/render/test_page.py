"""The web page and the SVG, in real Chromium."""

import os
import shutil

import numpy as np
import pytest

import refshard as rs

# Each label's box as drawn, less the font's spare height, against every other's and against the picture's edge.
COLLISIONS = """() => [...document.querySelectorAll("svg")].flatMap((svg) => {
  const edge = svg.getBoundingClientRect();
  const labels = [...svg.querySelectorAll("text")].map((text) => [text.textContent, text.getBoundingClientRect()]);
  labels.sort(([, a], [, b]) => a.top - b.top);
  const found = [];
  labels.forEach(([text, a], place) => {
    if (a.left < edge.left || a.right > edge.right || a.top < edge.top || a.bottom > edge.bottom) found.push(text);
    for (let next = place + 1; next < labels.length && labels[next][1].top < a.bottom - 1; next++) {
      const [other, b] = labels[next];
      if (a.left < b.right && b.left < a.right) found.push(`${text} meets ${other}`);
    }
  });
  return found;
})"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not os.environ.get("REFSHARD_REQUIRE_BROWSER"):
        pytest.importorskip("playwright", reason="the page is driven with playwright, which is not installed")
        if program is None:
            pytest.skip("the page is driven in Chromium, which is not on PATH (Debian: apt-get install chromium)")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program or "chromium")


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page from a file, offline. Any console message, error or request for another file fails the test."""
    context, troubles, path = browser.new_context(offline=True), [], tmp_path / "page.html"
    page = context.new_page()
    page.on("console", lambda message: troubles.append(message.text))
    page.on("pageerror", troubles.append)
    page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request.url))

    def open_page(html):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert troubles == []


def plan(shape, mesh, src, dst, **options):
    mesh = rs.parse_mesh(mesh) if isinstance(mesh, str) else mesh
    return rs.plan_redistribute(rs.Layout(shape, mesh, src), rs.Layout(shape, mesh, dst), **options)


def shown(page):
    return page.locator("section:visible svg").get_attribute("aria-label").partition(":")[0]


def marked(page):
    """The rank and text of each marked cell of a buffer in sight."""
    cells = page.locator("section:visible [data-rank] .marked")
    return cells.evaluate_all(
        "all => all.map((g) => [+g.closest('[data-rank]').dataset.rank, g.lastChild.textContent])"
    )


def test_stepping_by_click_and_by_arrow_key(visit):
    page = visit(plan("6x2", "dp=2,tp=2", "S(0),S(0)", "R,S(0)").to_html())
    seen = [shown(page)]
    for act in (
        lambda: page.keyboard.press("ArrowLeft"),
        lambda: page.click("#next"),
        lambda: page.keyboard.press("ArrowRight"),
        lambda: page.click("#previous"),
        lambda: page.get_by_role("button", name="Step 3").click(),
        lambda: page.keyboard.press("ArrowRight"),
        lambda: page.keyboard.press("ArrowLeft"),
    ):
        act()
        seen.append(shown(page))
    assert seen == ["Start and end"] * 2 + [f"Step {number}" for number in (1, 2, 1, 3, 3, 2)]


def test_pointing_marks_an_element_on_every_rank_that_has_it(visit):
    layout = rs.Layout((9, 3), rs.Mesh((2, 2)), "SS(0,2),R")
    page = visit(layout.to_html())
    page.locator('[data-box="7:8,2:3"]').first.hover()
    assert marked(page) == [[2, "23"], [3, "23"]]
    assert page.inner_text("#pointed") == "[7, 2] ranks 2, 3"
    page.locator("h1").hover()
    assert marked(page) == []


def test_a_clicked_element_stays_marked_from_step_to_step(visit):
    page = visit(plan("6", "2x2", "S(0),S(0)", "R,S(0)").to_html())
    page.locator('[data-box="5:6"]').first.click()
    page.get_by_role("button", name="Step 3").click()
    assert marked(page) == [[rank, "5"] for rank in (0, 1, 2, 3, 1, 3)]


def test_pointing_at_a_block_marks_those_that_overlap_it(visit):
    saved, wanted = (rs.Layout((2**60 + 2,), rs.Mesh(ranks), "S(0)") for ranks in (2, 3))
    page = visit(rs.plan_reads(saved, wanted, dtype="int8").to_html())
    page.locator(f'[data-box="0:{2**59 + 1}"]').hover()
    assert [rank for rank, _ in marked(page)] == [0, 1]


def test_mesh_names_stay_text(visit):
    name = "</title></script><b id=made>&amp;"
    page = visit(plan("4", rs.Mesh(2, names=[name]), "S(0)", "R").to_html())
    assert page.locator("#made").count() == 0
    assert name in page.title() and name in page.inner_text("h1") and name in page.inner_text("article")


def test_no_labels_collide(visit):
    square, line = rs.Mesh((32, 32)), rs.Mesh(1024)
    values = [
        rs.Layout((), rs.Mesh(2), "P(sum)"),
        rs.Layout((3, 4, 5), rs.Mesh((2, 2, 2), names=("数据并行" * 9, "b", "c" * 200)), "S(0),P(max),R"),
        rs.distribute(np.linspace(-1, 1, 15).reshape(5, 3), rs.Mesh(4), "S(0)"),
        rs.Layout((128256, 4096), square, "S(0),S(1)"),
        rs.Layout((128256, 4096), line, "S(1)"),
        plan("5x3", "4", "S(1)", "S(0)"),
        plan("1001x70", "2x3", "P(sum),SS(1,2)", "S(0),R", topology=rs.Topology("cuda")),
        plan("128256x4096", square, "S(0),S(1)", "S(1),R"),
        rs.plan_reads(rs.Layout((13, 6), rs.Mesh(4), "S(0)"), rs.Layout((13, 6), rs.Mesh((3, 2)), "S(1),R")),
        rs.plan_reads(rs.Layout((128256, 4096), line, "S(0)"), rs.Layout((128256, 4096), square, "S(0),S(1)")),
    ]
    page = visit("<meta charset=utf-8>" + "".join(value.to_svg() for value in values))
    assert page.evaluate(COLLISIONS) == []
    page.evaluate("document.querySelectorAll('text').forEach((text) => text.style.fontSize = '30px')")
    assert page.evaluate(COLLISIONS) != []
