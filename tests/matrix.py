"""`make matrix`: every area and every pinned case, on each torch release in an environment of its own.

It writes the table in notes/figures.md, and exits with 1 unless every cell passed. See notes/reference/releases.md.
"""

import argparse
import json
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

from refshard.defects import ledger
from refshard.defects.training.entry import RELEASES as TRAINING_RELEASES
from refshard.releases import RELEASES
from refshard_sim.conformance import conform
from refshard_sim.conformance.area import run_case
from refshard_sim.conformance.areas import AREA_NAMES, TRAINING, get_area
from refshard_sim.conformance.runner import installed_release
from refshard_sim.conformance.worlds import Worlds

ROOT = Path(__file__).resolve().parents[1]
START, END = "<!-- matrix: start -->", "<!-- matrix: end -->"
PINNED = "pinned"
ROWS = (*AREA_NAMES, PINNED)


def check_pinned_cases(worlds):
    """A pinned case must fail in the way that its entry names on just the listed releases, and never diverge."""
    release, problems = installed_release(), []
    for defect in ledger():
        if defect.area == TRAINING and release.name not in TRAINING_RELEASES:
            continue
        check = run_case(get_area(defect.area), defect.pinned, worlds, release)
        listed = release.name in defect.releases
        # Another entry's excuse does not hide a failure of this one's kind, on a release that this one omits.
        fails = any(each.is_symptom_of(defect) for each in check.mismatches)
        if check.unexcused or fails != listed or (listed and defect not in check.defects):
            problems.append(f"{defect.id} is {'listed' if listed else 'not listed'}, and its case is {check.verdict}")
    summary = f"{len(ledger(release))} of {len(ledger())} fail, as listed"
    return {"summary": f"**{len(problems)} not as listed**" if problems else summary, "problems": problems}


def check_area(name, options, worlds):
    area = conform([name], cases=options.cases, seed=options.seed, worlds=worlds).areas[name]
    problems = [f"skipped: {area.skipped}"] if area.skipped else []
    problems += [f"{each.case}: {each.mismatches[0]}\n{each.script}" for each in area.divergences]
    summary = "**skipped**" if area.skipped else f"{area.agree} / {area.known} / {area.diverged}"
    return {"summary": summary, "problems": problems, "cases": area.cases}


def result_path(options, release, row):
    return options.folder / "results" / f"{release}-{row}-{options.seed}.json"


def saved_result(options, release, row):
    path = result_path(options, release, row)
    return json.loads(path.read_text()) if path.exists() else None


def passed(result, cases=0):
    """Whether a cell has passed, in at least this many cases. The pinned row has no count."""
    return result is not None and not result["problems"] and result.get("cases", cases) >= cases


def run_here(options):
    """In one release's environment: run the rows, saving each as it ends."""
    torch = version("torch")
    if not torch.startswith(f"{options.here}."):
        sys.exit(f"{sys.executable} has torch {torch}, not {options.here}.")
    with Worlds() as worlds:
        for row in options.row:
            result = check_pinned_cases(worlds) if row == PINNED else check_area(row, options, worlds)
            result_path(options, options.here, row).write_text(json.dumps({"torch": torch, **result}))
            print(f"torch {torch} {row}: {result['summary']}", *result["problems"], sep="\n", flush=True)


def environment(options, release):
    """The Python that was given for a release, or else that of an environment built here on first use."""
    given = dict(each.partition("=")[::2] for each in options.python)
    if release in given:
        return given[release]
    folder = options.folder / f"torch-{release}"
    if not folder.exists():
        venv.create(folder, with_pip=True)
    install = ["-m", "pip", "install", "--quiet", f"torch=={release}.*", "--editable", f"{ROOT}[pytest]"]
    subprocess.run([folder / "bin/python", *install], check=True)
    return folder / "bin/python"


def run_release(options, release):
    """Run a release's rows. Unless resuming, old results go first, so that a crash cannot leave a pass behind."""
    saved = {row: saved_result(options, release, row) for row in options.row or ROWS}
    rows = [row for row, result in saved.items() if not (options.resume and passed(result, options.cases))]
    for row in () if options.resume else rows:
        result_path(options, release, row).unlink(missing_ok=True)
    if rows:
        arguments = [f"--{name}={getattr(options, name)}" for name in ("cases", "seed", "folder")]
        arguments += [f"--here={release}", *(f"--row={row}" for row in rows)]
        subprocess.run([environment(options, release), "-m", "tests.matrix", *arguments], cwd=ROOT, check=False)


def table(results, seed):
    """Markdown for `{release: {row: result or None}}`."""
    versions = [next((each["torch"] for each in rows.values() if each), name) for name, rows in results.items()]
    lines = [["area", *(f"torch {each}" for each in versions)], ["---"] * (len(results) + 1)]
    for row in ROWS:
        cells = [rows[row]["summary"] if rows[row] else "**not run**" for rows in results.values()]
        lines.append(["ledger's pinned cases" if row == PINNED else f"`{row}`", *cells])
    caption = f"Cases that agree / are known defects / diverged, with seed {seed}, on 4, 6 and 8 CPU ranks over Gloo."
    return "\n".join([caption, "", *(f"| {' | '.join(line)} |" for line in lines)])


def write_table(page, text):
    """Replace what lies between the page's markers, or add a section if it has none."""
    old = page.read_text() if page.exists() else "# Results\n"
    if START not in old:
        old += f"\n## Four torch releases\n\n{START}\n{END}\n"
    before, rest = old.split(START, 1)
    page.write_text(f"{before}{START}\n{text}\n{rest[rest.index(END) :]}")


def parse_options(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.matrix", description=__doc__)
    parser.add_argument("--cases", type=int, default=500, help="cases per area")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--release", action="append", choices=RELEASES, help="run only this release; repeatable")
    parser.add_argument("--row", action="append", choices=ROWS, help="run only this row; repeatable")
    parser.add_argument("--resume", action="store_true", help="keep the cells that have already passed")
    parser.add_argument("--python", action="append", default=[], metavar="RELEASE=PATH", help="use this environment")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/refshard/matrix", help="for environments")
    parser.add_argument("--page", type=Path, default=ROOT / "notes/figures.md", help="where the table goes")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    for given in options.python:
        release, _, path = given.partition("=")
        if release not in RELEASES or not Path(path).is_file():
            parser.error(f"--python {given} must name a release ({', '.join(RELEASES)}), then =, then a Python's path")
    options.folder = options.folder.resolve()
    return options


def main(argv=None):
    options = parse_options(argv)
    (options.folder / "results").mkdir(parents=True, exist_ok=True)
    if options.here:
        return run_here(options)
    for release in options.release or RELEASES:
        run_release(options, release)
    results = {release: {row: saved_result(options, release, row) for row in ROWS} for release in RELEASES}
    text = table(results, options.seed)
    write_table(options.page, text)
    print(text)
    return int(not all(passed(result, options.cases) for rows in results.values() for result in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
