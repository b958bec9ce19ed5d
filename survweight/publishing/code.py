"""A standalone function in Python or R."""

import inspect
import keyword
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import resources

from survweight.publishing import helpers
from survweight.publishing.expressions import Applied, Expression, Notation, Symbol, op, parts

_R_RESERVED = (
    "if else repeat while function for in next break TRUE FALSE NULL Inf NaN NA NA_integer_ "
    "NA_real_ NA_character_ NA_complex_"
).split()
_PYTHON_HELPERS = {name: f for name, f in vars(helpers).items() if inspect.isfunction(f)}


@dataclass(frozen=True)
class Program:
    """The steps from a patient's values to a `result`.

    Attributes
    ----------
    title
    inputs
        For each column, "text" or "numbers".
    checks
        What must not be 0, and the message if it is.
    labels
        The name of each column of the result, if it has several.
    """

    title: str
    inputs: dict[str, str]
    checks: dict[Expression, str]
    steps: dict[Symbol, Expression]
    result: Expression
    labels: tuple[str, ...]

    def to_python(self) -> str:
        """Return a module that defines ``risk`` and needs only NumPy."""
        names = self._names(_identifier, ["np", "__debug__", *keyword.kwlist, *_PYTHON_HELPERS])
        notation = Notation("python", _python_number, ascii, names.__getitem__)
        arguments = [names[Symbol(name)] for name in self.inputs]
        lines = [
            '"""Written by survweight. Give risk() one patient\'s values, or columns of them."""',
            "",
            "import numpy as np",
            "\n",
            f"def risk({', '.join(arguments)}):",
            *_indented([*self._comments(arguments), *self._body(notation, "=", ",")], 4),
            f"    return np.asarray({notation.write(self.result)})[()]",
        ]
        called = {notation.write(op(name, 0.0, 0.0, 0.0)) for name in self._operations()}
        sources = {name: inspect.getsource(f).rstrip() for name, f in _PYTHON_HELPERS.items()}
        return "\n\n\n".join(["\n".join(lines), *_needed(sources, called)]) + "\n"

    def to_r(self) -> str:
        """Return a script that defines ``risk`` and needs no package."""
        names = self._names(lambda name: f"x{name}" if re.fullmatch(r"(\.\..*)?", name) else name)
        notation = Notation("r", _r_number, _r_string, lambda symbol: _r_name(names[symbol]))
        arguments = [names[Symbol(name)] for name in self.inputs]
        result = notation.write(self.result)
        if self.labels:
            result = f"`colnames<-`({result}, c({', '.join(map(_r_string, self.labels))}))"
        lines = [
            "# Written by survweight. Give risk() one patient's values, or columns of them.",
            f"risk <- function({', '.join(map(_r_name, arguments))}) {{",
            *_indented([*self._comments(arguments), *self._body(notation, "<-", ""), result], 2),
            "}",
        ]
        called = {notation.write(op(name, 0.0, 0.0, 0.0)) for name in self._operations()}
        script = resources.files("survweight.publishing").joinpath("helpers.R").read_text("utf-8")
        blocks = script.strip().split("\n\n")
        sources = {re.findall(r"(?m)^(\.\w+) <-", block)[0]: block for block in blocks}
        return "\n\n".join(["\n".join(lines), *_needed(sources, called)]) + "\n"

    def _names(self, spelt: Callable[[str], str], taken: Iterable[str] = ()) -> dict[Symbol, str]:
        """Name each symbol. A column keeps its own name if it can."""
        names, used = {}, set(taken)
        symbols = [*map(Symbol, self.inputs), *self.steps]
        for symbol in sorted(symbols, key=lambda s: (s.derived, spelt(s.name) != s.name)):
            name = spelt(symbol.name)
            while name in used:
                name += "_"
            names[symbol] = name
            used.add(name)
        return names

    def _comments(self, arguments: list[str]) -> list[str]:
        pairs = zip(arguments, self.inputs, strict=True)
        notes = [self.title, *(f"{a} is the column {b!r}." for a, b in pairs if a != b)]
        if self.labels:
            notes.append(f"The result has a column for each of: {'; '.join(self.labels)}.")
        return [f"# {one_line(note)}" for note in notes]

    def _body(self, notation: Notation, assign: str, last_comma: str) -> list[str]:
        write = notation.write
        lines = [
            f"{write(Symbol(name))} {assign} {write(op(kind, Symbol(name)))}"
            for name, kind in self.inputs.items()
        ]
        lines += [write(op("require", *check)) for check in self.checks.items()]
        for symbol, step in self.steps.items():
            if isinstance(step, Applied) and step.name in ("total", "table"):  # an item to a line
                (*items, last), empty = map(write, step.arguments), write(op(step.name))
                lines.append(f"{write(symbol)} {assign} {empty[:-1]}")
                lines += [*(f"    {item}," for item in items), f"    {last}{last_comma}", empty[-1]]
            else:
                lines.append(f"{write(symbol)} {assign} {write(step)}")
        return lines

    def _operations(self) -> set[str]:
        roots = [
            *self.steps.values(),
            *(op("require", check) for check in self.checks),
            self.result,
        ]
        names = {part.name for root in roots for part in parts(root) if isinstance(part, Applied)}
        return names | set(self.inputs.values())


def one_line(text: str) -> str:
    """Spell out newlines and whatever else does not print."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _indented(lines: list[str], depth: int) -> list[str]:
    return [" " * depth + line for line in lines]


def _needed(sources: dict[str, str], callers: set[str]) -> list[str]:
    """Return the helpers that some code calls, directly or not."""
    while found := {s for name, s in sources.items() if f"{name}(" in "".join(callers)} - callers:
        callers = callers | found
    return [source for source in sources.values() if source in callers]


def _identifier(name: str) -> str:
    normal = unicodedata.normalize("NFKC", name)  # as Python reads names
    kept = "".join(c if f"_{c}".isidentifier() else "_" for c in normal)
    return kept if kept.isidentifier() else f"x{kept}"


def _python_number(value: float) -> str:
    text = repr(value).removesuffix(".0")
    return text if math.isfinite(value) else re.sub("(?=inf|nan)", "np.", text)


def _r_number(value: float) -> str:
    return repr(value).removesuffix(".0").replace("inf", "Inf").replace("nan", "NA")


def _r_string(text: str) -> str:
    plain = (c if " " <= c <= "~" and c not in '"\\' else f"\\U{{{ord(c):x}}}" for c in text)
    return f'"{"".join(plain)}"'


def _r_name(name: str) -> str:
    if re.fullmatch(r"[A-Za-z][\w.]*", name, re.ASCII) and name not in _R_RESERVED:
        return name
    # Between backticks R takes escaped bytes, but not escaped code points.
    escaped = (
        c if c.isprintable() and c not in "`\\" else "".join(f"\\x{b:02x}" for b in c.encode())
        for c in name
    )
    return f"`{''.join(escaped)}`"
