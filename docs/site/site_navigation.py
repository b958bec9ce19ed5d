"""The site's menu, added to the README so that no page needs Sphinx's own syntax."""

import re
import shutil
from fnmatch import fnmatch
from pathlib import Path

from sphinx.application import Sphinx

# A page goes under the first pattern that it matches, in the order of the patterns.
MENU = {
    "Start": ["docs/choosing", "docs/coming-from-r"],
    "Vignettes": ["vignettes/*"],
    "Manual": [
        "docs/formulas",
        "docs/methods",
        "docs/statistics",
        "docs/landmarks",
        "docs/workflow",
        "docs/importance",
        "docs/plots",
        "docs/publishing",
        "docs/file-format",
    ],
    "Learners": ["docs/learners/glm", "docs/learners/cox", "docs/learners/*"],
    "Reference": [
        "docs/api",
        "docs/reference/index",
        "docs/r-differences",
        "docs/limits",
        "docs/bibliography",
    ],
    "Project": ["docs/accuracy", "docs/performance", "CHANGELOG", "*"],
}


def _in_natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(4), name)


def add_menu(app: Sphinx, page: str, source: list[str]) -> None:
    if page != app.config.root_doc:
        return
    app.env.note_reread()  # pages may have come or gone
    left = {name for name in app.env.found_docs if not fnmatch(name, "docs/reference/*/*")} - {page}
    for caption, patterns in MENU.items():
        entries = []
        for pattern in patterns:
            entries += sorted((n for n in left if fnmatch(n, pattern)), key=_in_natural_order)
            left -= set(entries)
        lines = ["```{toctree}", ":hidden:", f":caption: {caption}", "", *entries, "```"]
        source[0] += "\n" + "\n".join(lines) + "\n"


def add_front_page(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.name == "html":
        shutil.copy(Path(app.outdir, f"{app.config.root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", add_menu)
    app.connect("build-finished", add_front_page)
    return {"parallel_read_safe": True}
