"""Run benchmarks and studies, and write each one's tables between its markers in docs/."""

import argparse
import importlib
import re
from collections.abc import Iterator
from pathlib import Path

import survweight as sw
from benchmarks.harness import race_table

_DOCS = Path(__file__).parents[1] / "docs"
_RACES = "glm cox gam trees trees_large boosting knn mars bayesnet svm statistics".split()
_STUDIES = [path.stem for path in sorted((Path(__file__).parent / "studies").glob("*.py"))]
_PARTS = [*_RACES, "overheads", "breadth", *(f"studies.{name}" for name in _STUDIES)]


def _tables(part: str) -> Iterator[sw.Table]:
    module = importlib.import_module(f"benchmarks.{part}")
    yield from [race_table(module.races())] if part in _RACES else module.tables()


def _publish(part: str, tables: list[sw.Table]) -> None:
    start, end = f"<!-- {part} -->", f"<!-- end of {part} -->"
    section = "\n\n".join([start, *(table.to_markdown() for table in tables), end])
    pattern = re.compile(f"{re.escape(start)}.*{re.escape(end)}", re.DOTALL)
    for page in _DOCS.rglob("*.md"):
        text = page.read_text(encoding="utf-8")
        if match := pattern.search(text):
            page.write_text(text[: match.start()] + section + text[match.end() :], encoding="utf-8")
            return
    raise SystemExit(f"No page in {_DOCS} has the marker {start}.")


def main() -> None:
    """Run the parts named on the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="+", metavar="part", help=f"{', '.join(_PARTS)}, or all")
    parts = parser.parse_args().parts
    if unknown := set(parts) - {*_PARTS, "all"}:
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    for part in _PARTS if "all" in parts else parts:
        tables = list(_tables(part))
        print(*tables, sep="\n\n", flush=True)
        if part != "breadth":  # it is for finding slow spots, and too long for a manual
            _publish(part, tables)


if __name__ == "__main__":
    main()
