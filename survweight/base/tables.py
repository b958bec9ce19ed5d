"""One renderer for every result: as text, HTML, Markdown and LaTeX."""

import html
import math
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, TypeAlias

import pandas as pd

P_VALUE = "p"
"""A column format for p-values. Any other format is one that `format` takes."""

_TEXT_WIDTH = 88
_RULE = "1px solid rgba(128,128,128,.6)"  # grey, with inherited text colours, suits any theme
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\ensuremath{\sim}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\N{GREATER-THAN OR EQUAL TO}": r"\ensuremath{\geq}",  # common in levels; pdflatex has none
        "\N{LESS-THAN OR EQUAL TO}": r"\ensuremath{\leq}",
        "\N{GREEK SMALL LETTER MU}": r"\ensuremath{\mu}",
        "`": r"\textasciigrave{}",
        "[": "{[}",  # after a row's end, a bracket or star would be read as its argument
        "*": "{*}",
        "\n": " ",
    }
)


class Displayable:
    """A result that prints, shows in a notebook and exports, all from its `blocks`."""

    def blocks(self) -> "list[Block]":
        """Return the headings, paragraphs and tables that make up the result."""
        raise NotImplementedError

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != "blocks"]  # it is not for users

    def __repr__(self) -> str:
        return render(self.blocks(), "text")

    def _repr_html_(self) -> str:
        return self.to_html()

    def to_html(self) -> str:
        """Return the result as an HTML fragment."""
        # The classes stop MathJax from reading a label's dollar signs as mathematics.
        classes = "survweight tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}">\n{render(self.blocks(), "html")}\n</div>'

    def to_markdown(self) -> str:
        """Return the result as Markdown, with pipe tables."""
        return render(self.blocks(), "markdown")

    def to_latex(self) -> str:
        """Return the result as LaTeX. The tables need the booktabs package."""
        return render(self.blocks(), "latex")


@dataclass(frozen=True)
class Paragraph:
    """Prose. A newline starts a new line. A bare string among blocks is a paragraph."""

    text: str

    def _as_text(self) -> str:
        return "\n".join(
            line
            if len(line) <= _TEXT_WIDTH
            else textwrap.fill(line, _TEXT_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
            for line in self.text.splitlines()
        )

    def _as_html(self) -> str:
        return f"<p>{'<br>'.join(map(html.escape, self.text.splitlines()))}</p>"

    def _as_markdown(self) -> str:
        return "  \n".join(map(_escape_markdown, self.text.splitlines()))

    def _as_latex(self) -> str:
        return "\\noindent " + " \\\\\n".join(map(_escape_latex, self.text.splitlines()))


@dataclass(frozen=True)
class Heading:
    """The title of a result or of a part of it."""

    text: str

    def _as_text(self) -> str:
        return self.text

    def _as_html(self) -> str:
        return f"<h4>{html.escape(self.text)}</h4>"

    def _as_markdown(self) -> str:
        return f"**{_escape_markdown(self.text)}**"

    def _as_latex(self) -> str:
        return f"\\noindent\\textbf{{{_escape_latex(self.text)}}}"


@dataclass(frozen=True)
class Verbatim:
    """Lines whose spacing matters, such as the rules of a tree."""

    text: str

    def _as_text(self) -> str:
        return self.text

    def _as_html(self) -> str:
        return f"<pre>{html.escape(self.text)}</pre>"

    def _as_markdown(self) -> str:
        return textwrap.indent(self.text, "    ")

    def _as_latex(self) -> str:
        lines = (
            "\\mbox{}" + _escape_latex(line).replace(" ", "~") for line in self.text.split("\n")
        )
        return "{\\noindent\\ttfamily " + " \\\\\n".join(lines) + "\\par}"


@dataclass(frozen=True, repr=False, eq=False)
class Table(Displayable):
    """A table that prints and exports as the package's own results do.

    Parameters
    ----------
    columns : DataFrame or dict of sequences
        A DataFrame's index becomes the first column.
    title : str, optional
        Shown above the table.
    formats : dict, optional
        For a column of numbers, a format such as ``".3f"`` or ``".1%"``, or ``"p"`` for
        p-values. By default whole numbers show in full and others to four digits. NaN is blank.

    Examples
    --------
    >>> import survweight as sw
    >>> print(sw.Table({"site": ["A & B"], "risk": [0.052]}, formats={"risk": ".1%"}).to_markdown())
    | site | risk |
    | :-- | --: |
    | A \\& B | 5.2% |
    """

    columns: Mapping[str, Any] | pd.DataFrame
    title: str = ""
    formats: Mapping[str, str] = field(default_factory=dict)

    def blocks(self) -> "list[Block]":
        """Return the table as the only block."""
        return [self]

    def to_frame(self) -> pd.DataFrame:
        """Return the unrounded values, indexed by the first column."""
        if isinstance(self.columns, pd.DataFrame):
            return self.columns.copy()
        frame = pd.DataFrame(dict(self.columns))
        return frame.set_index(frame.columns[0])

    def _cells(self) -> tuple[list[Sequence[str]], list[bool]]:
        """Return the rows as text, header first, and which columns are aligned left."""
        named: list[tuple[Any, Iterable[Any]]] = list(self.columns.items())
        if isinstance(self.columns, pd.DataFrame):
            index = self.columns.index
            levels = enumerate(index.names)
            named = [(name or "", index.get_level_values(j)) for j, name in levels] + named
        texts, left = [], []
        for name, column in named:
            values = column.tolist() if hasattr(column, "tolist") else list(column)
            style = self.formats.get(name, P_VALUE if name == "pvalue" else None)
            texts.append([str(name), *(format_value(value, style) for value in values)])
            left.append(all(isinstance(value, str) for value in values))
        return list(zip(*texts, strict=True)), left

    def _as_text(self) -> str:
        rows, left = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "  ".join(
            f"{{:{'<' if flush else '>'}{width or 1}}}"
            for flush, width in zip(left, widths, strict=True)
        )
        lines = [layout.format(*row).rstrip() for row in rows]
        return "\n".join([self.title, *lines] if self.title else lines)

    def _as_html(self) -> str:
        rows, left = self._cells()

        def line(row: Sequence[str], tag: str, rule: str) -> str:
            cells = (
                f'<{tag} style="text-align:{"left" if flush else "right"};padding:2px 10px{rule}">'
                f"{html.escape(cell)}</{tag}>"
                for cell, flush in zip(row, left, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        caption = (
            '<caption style="caption-side:top;text-align:left;font-weight:600;color:inherit;'
            f'white-space:nowrap">{html.escape(self.title)}</caption>'
        )
        body = "\n".join(line(row, "td", "") for row in rows[1:])
        return (
            f'<table style="border-collapse:collapse;margin:.8em 0;border-bottom:{_RULE};'
            f'font-variant-numeric:tabular-nums;width:auto">{caption if self.title else ""}\n'
            f"<thead>{line(rows[0], 'th', f';border-bottom:{_RULE}')}</thead>\n"
            f"<tbody>\n{body}\n</tbody></table>"
        )

    def _as_markdown(self) -> str:
        rows, left = self._cells()
        escaped = [[_escape_markdown(cell) for cell in row] for row in rows]
        escaped.insert(1, [":--" if flush else "--:" for flush in left])
        table = "\n".join(f"| {' | '.join(row)} |" for row in escaped)
        return f"{Heading(self.title)._as_markdown()}\n\n{table}" if self.title else table

    def _as_latex(self) -> str:
        rows, left = self._cells()
        header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
        alignment = "".join("l" if flush else "r" for flush in left)
        lines = [f"\\noindent\\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule"]
        table = "\n".join([*lines, *body, r"\bottomrule", r"\end{tabular}"])
        return f"{Heading(self.title)._as_latex()}\n\n{table}" if self.title else table


Block: TypeAlias = str | Heading | Verbatim | Table


def render(blocks: Iterable[Block], style: str) -> str:
    """Return blocks as "text", "html", "markdown" or "latex"."""
    parts = (Paragraph(block) if isinstance(block, str) else block for block in blocks)
    gap = "\n\n\\medskip\n" if style == "latex" else "\n\n"
    return gap.join(getattr(part, f"_as_{style}")() for part in parts)


def format_value(value: object, style: str | None = None) -> str:
    """Return one cell as text."""
    if isinstance(value, str | bool):
        return str(value)
    if value is None or value is pd.NA or (isinstance(value, Real) and math.isnan(value)):
        return ""
    if not isinstance(value, Real):
        return str(value)
    if style == P_VALUE:
        return "<0.0001" if value < 1e-4 else f"{value:.4f}"
    if style is None and (isinstance(value, Integral) or 1e3 <= abs(float(value)) < 1e9):
        style = ",.0f"
    return format(value, style or "#.4g")


def p_phrase(pvalue: float) -> str:
    """Return "p = 0.0312" or "p < 0.0001"."""
    text = format_value(pvalue, P_VALUE)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def distinguishing_digits(values: Collection[float]) -> int:
    """Return the fewest significant digits, at least 3, at which distinct values print apart."""
    enough = (d for d in range(3, 17) if len({f"{v:.{d}g}" for v in values}) == len(values))
    return next(enough, 17)


def _escape_latex(text: str) -> str:
    return re.sub(r"^-(?=\d)", r"\\textminus{}", text.translate(_LATEX_ESCAPES))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", text).replace("\n", " ")
