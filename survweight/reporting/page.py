"""Sections of text, tables and figures, laid out as one HTML page that prints well."""

import base64
import html
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from survweight.base.tables import Block, render
from survweight.errors import SurvweightError

_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<h1>{title}</h1>
{opening}
<nav><ol>{contents}</ol></nav>
{sections}
</body>
</html>
"""
_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 58rem; margin: auto; padding: 1rem;
  counter-reset: section; }
h1 { font-size: 1.6em; line-height: 1.25; }
h2 { font-size: 1.25em; margin-top: 1.6em; border-bottom: 1px solid rgba(128, 128, 128, .5); }
h2::before { counter-increment: section; content: counter(section) ". "; }
h4 { margin: 1.2em 0 .3em; }
h1, p, pre { overflow-wrap: anywhere; }
a { color: inherit; }
nav ol { columns: 2; }
section { overflow-x: auto; }
table { font-size: .92em; min-width: 60%; }
td { vertical-align: top; }
caption { white-space: normal !important; }
pre { font-size: .88em; white-space: pre-wrap; }
figure { margin: .8em 0; }
figcaption, .absent { font-size: .92em; }
img { background: white; max-width: 100%; }
.absent { border-left: 3px solid rgba(128, 128, 128, .6); padding-left: .7em; }
@page { margin: 18mm 16mm; @bottom-center { content: counter(page); font: 8pt sans-serif; } }
@media print {
  body { font-size: 9.5pt; max-width: none; padding: 0; }
  section { overflow: visible; }
  a { text-decoration: none; }
  h2, h4, caption, p:has(+ pre) { break-after: avoid; }
  figure, pre, tr, .absent, table:not(:has(tr:nth-child(16))) { break-inside: avoid; }
  td, th { padding: 1px 6px !important; }
  img { max-height: 215mm; }
}
"""


@dataclass(frozen=True)
class Picture:
    """A figure as SVG, with its caption."""

    svg: bytes
    caption: str


@dataclass(frozen=True)
class Absent:
    """Stands where something cannot be given, and says why."""

    what: str
    why: str


Part: TypeAlias = Block | Picture | Absent
Sections: TypeAlias = Mapping[str, Sequence[Part]]


def picture(draw: Callable[[Any], object], caption: str, width: float, height: float) -> list[Part]:
    """Let `draw` fill a matplotlib figure of so many inches, whatever the user's own style."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", {"font.size": 8, "svg.hashsalt": "report"}]):
        figure, buffer = Figure((width, height), layout="constrained"), io.BytesIO()
        draw(figure)
        figure.savefig(buffer, format="svg", metadata={"Date": None}, bbox_inches="tight")
    return [Picture(buffer.getvalue(), caption)]


def attempt(what: str, make: Callable[..., list[Part]], *arguments: Any) -> list[Part]:
    """Return some parts or, if the package refuses to make them, its reason."""
    try:
        return make(*arguments)
    except SurvweightError as error:
        return [Absent(what, str(error))]


def is_given(parts: Sequence[Part]) -> bool:
    """Whether a section holds anything but the reasons for which it is empty."""
    return not all(isinstance(part, Absent) for part in parts)


def as_page(title: str, opening: Sequence[Part], sections: Sections) -> str:
    """Return the whole document. All text in it is escaped."""
    names = list(enumerate(map(html.escape, sections), 1))
    bodies = (
        f'<section id="s{number}">\n<h2>{name}</h2>\n{_as_html(parts)}\n</section>'
        for (number, name), parts in zip(names, sections.values(), strict=True)
    )
    return _PAGE.format(
        title=html.escape(title),
        style=_STYLE,
        opening=_as_html(opening),
        contents="".join(f'<li><a href="#s{number}">{name}</a></li>' for number, name in names),
        sections="\n".join(bodies),
    )


def _as_html(parts: Sequence[Part]) -> str:
    def one(part: Part) -> str:
        if isinstance(part, Absent):
            what, why = html.escape(part.what), html.escape(part.why)
            return f'<p class="absent"><b>Not given: {what}.</b> {why}</p>'
        if isinstance(part, Picture):
            source, text = base64.b64encode(part.svg).decode(), html.escape(part.caption)
            image = f'<img alt="{text}" src="data:image/svg+xml;base64,{source}">'
            return f"<figure>{image}<figcaption>{text}</figcaption></figure>"
        return render([part], "html")

    return "\n".join(map(one, parts))
