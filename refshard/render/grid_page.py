"""A grid's results as one web page: what fails, and then a row for each combination."""

from html import escape

from refshard.grid.results import Results, Status, Trial
from refshard.grid.wording import describe_trial, remarks, verdict, whole_comparison
from refshard.render.page import plain_page
from refshard.text import printable


def _safe(*texts: str) -> str:
    return "\n".join(escape(printable(line)) for text in texts for line in text.split("\n"))


def _class(trial: Trial) -> str:
    return trial.status.name.lower()


def _row(results: Results, trial: Trial) -> str:
    explanation = results.explanation_of(trial)
    cells = ""
    for at, (axis, index) in enumerate(zip(results.grid.axes, trial.combination)):
        look = "blamed" if explanation and explanation.combination[at] else "chosen" if index else "first"
        cells += f'<td class="{look}">{_safe(axis.label(index))}</td>'
    status = trial.status.value
    if explanation:
        status = f'<a href="#set-{results.shrunk.index(explanation)}">{status}</a>'
    why = "" if trial.combination in results.planned else ", not planned"
    return (
        f'<tbody class="{_class(trial)}"><tr><th>{status}</th>{cells}</tr>\n<tr><td></td>'
        f'<td colspan="{len(trial.combination)}"><details><summary>{trial.seconds:.1f} s{why}</summary>'
        f"<pre>{_safe(whole_comparison(trial))}</pre></details></td></tr></tbody>\n"
    )


def draw_grid(results: Results) -> str:
    sets = ""
    for trial in (trial for status in Status for trial in results.with_status(status)):
        title, *lines, command = describe_trial(trial)
        sets += (
            f'<section class="{_class(trial)}" id="set-{results.shrunk.index(trial)}"><h2>{_safe(title[:-1])}</h2>'
            f"<pre>{_safe(*(line[2:] for line in lines))}</pre><code>{_safe(command.strip())}</code></section>\n"
        )
    notes = "".join(f"<pre>{_safe(*paragraph)}</pre>" for paragraph in remarks(results))
    names = "".join(f"<th>{_safe(axis.name)}</th>" for axis in results.grid.axes)
    first = "".join(f"<td>{_safe(axis.label(0))}</td>" for axis in results.grid.axes)
    body = f"""<main class="grid">
{sets}{notes}
<h2>Combinations</h2>
<p>In the order in which they ran. First choices are grey, and those to blame are filled. Open a row for its report.</p>
<table><thead><tr><th></th>{names}</tr><tr><th>reference</th>{first}</tr></thead>
{"".join(_row(results, trial) for trial in results.trials)}</table>
</main>"""
    return plain_page("refshard check", verdict(results), body, "grid.css")
