import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "vignettes"


def kinds_of_output(notebook):
    return [
        sorted({kind for output in cell.outputs for kind in output.get("data", ["text"])})
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_vignette_runs_without_warnings_and_has_its_outputs_stored(path):
    import nbformat

    fresh = runpy.run_path(FOLDER / "build.py")["execute"](path)
    outputs = [output for cell in fresh.cells for output in cell.get("outputs", ())]
    assert [output.text for output in outputs if "Warning" in output.get("text", "")] == []
    assert kinds_of_output(nbformat.read(path, as_version=4)) == kinds_of_output(fresh)


def test_quickstart(capsys):
    runpy.run_path(FOLDER / "quickstart.py")
    assert "Hosmer-Lemeshow" in capsys.readouterr().out
