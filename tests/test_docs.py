"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
}
CODE = re.compile(r"^```python\n(.*?)^```", re.S | re.M)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if CODE.search(text)])
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(CODE.findall(PAGES[page])), page, "exec"), {"__name__": "page"})
    plt.close("all")


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`|\$\$.*?\$\$|\$[^$\n]*\$", "", PAGES[page], flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [t for t in targets if not ((ROOT / page).parent / t).exists()] == []


def test_every_call_that_replaces_one_of_rs_runs():
    text, names = PAGES["docs/coming-from-r.md"], {}
    exec("\n".join(CODE.findall(text)), names)
    cells = re.findall(r"^\| .* \| (?!\[)(.*) \|$", text, re.M)
    calls = [call for cell in cells for call in re.findall(r"`(.*?)`", cell)]
    assert len(calls) > 50
    for call in calls:
        assert str(eval(call, names)), call
        plt.close("all")
