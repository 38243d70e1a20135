"""One self-contained web page, for a picture or a report."""

import base64
import hashlib
from collections.abc import Sequence
from html import escape
from importlib.resources import files

from refshard.render.scene import Picture
from refshard.render.svg import draw_frame
from refshard.render.wording import Passage
from refshard.text import printable


def _safe(text: str) -> str:
    return escape(printable(text))


def _navigation(picture: Picture) -> str:
    if len(picture.frames) < 2:
        return ""
    tabs = "".join(f'<button class="tab">{_safe(frame.title.partition(":")[0])}</button>' for frame in picture.frames)
    return f'<nav><button id="previous">← Back</button>{tabs}<button id="next">Next →</button></nav>'


def draw_page(picture: Picture, passages: Sequence[Passage]) -> str:
    """A page that steps through the frames and, on pointing, marks an element wherever it is."""
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    frames = "".join(f"<section>{draw_frame(frame)}</section>\n" for frame in picture.frames)
    explanation = "".join(
        f"<h2>{_safe(passage.heading)}</h2>" + "".join(f"<p>{_safe(line)}</p>" for line in passage.paragraphs)
        for passage in passages
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<link rel="icon" href="data:,">
<title>{_safe(picture.title)}</title>
<style>{style}</style>
</head>
<body>
<header>
<h1>{_safe(picture.title)}</h1>
{_navigation(picture)}
<p id="pointed" aria-live="polite">Point at an element to find it on every rank. Click to keep it marked.</p>
</header>
<main>{frames}</main>
<article>{explanation}</article>
<script>{script}</script>
</body>
</html>
"""


def plain_page(title: str, heading: str, body: str, stylesheet: str) -> str:
    """A page that runs no script and loads nothing. Only `body` is markup."""
    style = "".join(files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", stylesheet))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>{_safe(title)}</title>
<style>{style}</style>
</head>
<body>
<header><h1>{_safe(heading)}</h1></header>
{body}
</body>
</html>
"""
