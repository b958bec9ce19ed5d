"""A page for each public name and each kind of result, and links to them from the manual."""

import inspect
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

import survweight as sw
from survweight.base.tables import Displayable
from survweight.workflow.imputation import Imputations


def _descendants(parent: type) -> Iterator[type]:
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)


def documented() -> dict[str, Any]:
    """Return everything that gets a page, by the name under which it can be imported."""
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (sw, sw.datasets)
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    }
    results = {*_descendants(Displayable), Imputations} - set(public.values())
    return public | {f"{result.__module__}.{result.__name__}": result for result in results}


def _is(thing: Any, *kinds: type) -> bool:
    return inspect.isclass(thing) and issubclass(thing, kinds)


def _group(thing: Any) -> str:
    if thing in (sw.Learner, sw.Model, sw.Trained, sw.saved):
        return "Your own learner"
    if _is(thing, sw.Learner):
        return "Learners"
    if inspect.isclass(thing):
        return "Errors" if _is(thing, Exception) else "Results"
    groups = {"api": "Models", "plots": "Plots", "datasets": "Data"}
    return groups.get(thing.__module__.split(".")[1], "Workflow")


GROUPS = [
    "Models",
    "Workflow",
    "Plots",
    "Results",
    "Learners",
    "Your own learner",
    "Data",
    "Errors",
]


def _title(name: str) -> str:
    return name.removeprefix("survweight.") if ".datasets." in name else name.rpartition(".")[2]


def _path(name: str, thing: Any) -> str:
    # Two folders, as `cox` and `Cox` would be one file on macOS and Windows.
    return f"{'classes' if inspect.isclass(thing) else 'functions'}/{_title(name)}"


def _page(name: str, thing: Any) -> str:
    if not inspect.isclass(thing):
        directive = f".. autofunction:: {name}"
    elif _group(thing) in ("Learners", "Errors"):
        directive = f".. autoclass:: {name}"
    else:
        directive = (
            f".. autoclass:: {name}\n   :members:\n   :inherited-members: list\n"
            "   :exclude-members: blocks"
        )
    return f"{_title(name)}\n{'=' * len(_title(name))}\n\n{directive}\n"


def _index(things: dict[str, Any]) -> str:
    lines = ["Functions and classes", "=====================", ""]
    for group in GROUPS:
        names = sorted((n for n in things if _group(things[n]) == group), key=_title)
        lines += [group, "-" * len(group), "", ".. autosummary::", "   :nosignatures:", ""]
        lines += [f"   ~{name}" for name in names]
        lines += ["", ".. toctree::", "   :hidden:", ""]
        lines += [*(f"   {_path(name, things[name])}" for name in names), ""]
    return "\n".join(lines)


def write_pages(app: Sphinx) -> None:
    folder, things = Path(app.srcdir, "docs", "reference"), documented()
    shutil.rmtree(folder, ignore_errors=True)
    pages = {_path(name, thing): _page(name, thing) for name, thing in things.items()}
    for path, text in {"index": _index(things), **pages}.items():
        file = folder / f"{path}.rst"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")


def hide_constructor(app: Sphinx, what: str, name: str, thing: Any, *_: Any) -> Any:
    """Users are handed results, and never build them."""
    if what == "class" and _group(thing) == "Results" and thing is not sw.Table:
        return "", None
    return None


def link_names(app: Sphinx, tree: nodes.document) -> None:
    """Link code such as `sw.compare(a, b)`, `ipcw_glm` and `fit.predict()` to its page."""
    about_r = app.env.docname in ("docs/coming-from-r", "docs/r-differences")
    for code in list(tree.findall(nodes.literal)):
        found = re.match(r"(sw\.|fit\.|Fit\.)?((?:datasets\.)?\w+)(\(|$)", code.astext())
        if not found or not isinstance(code.parent, nodes.paragraph):
            continue
        # A bare `validate` may be R's, and a bare `importance()` is a method.
        if found[1] or not (about_r or code.astext().endswith("()")):
            owner = "survweight" if found[1] in (None, "sw.") else "survweight.Fit"
            link = addnodes.pending_xref(
                refdomain="py", reftype="obj", reftarget=f"{owner}.{found[2]}"
            )
            code.replace_self(link)
            link += code


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("builder-inited", write_pages)
    app.connect("autodoc-process-signature", hide_constructor)
    app.connect("doctree-read", link_names)
    return {"parallel_read_safe": True}
