"""Run every vignette in a Jupyter kernel and store its outputs: python vignettes/build.py."""

import base64
import sys
from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).parent


def execute(path: Path) -> nbformat.NotebookNode:
    """Return a notebook with fresh outputs. An error in any cell is raised."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%env TQDM_DISABLE=1\n%matplotlib inline"))
    resources = {"metadata": {"path": FOLDER}}
    nbclient.NotebookClient(
        notebook, timeout=600, record_timing=False, resources=resources
    ).execute()
    del notebook.cells[0]
    for number, cell in enumerate((c for c in notebook.cells if c.cell_type == "code"), 1):
        cell.execution_count = number
        for output in cell.outputs:
            if "execution_count" in output:
                output.execution_count = number
    return notebook


def main() -> None:
    """Rebuild the notebooks named, or all, and the README's picture from the cell so tagged."""
    for path in [*map(Path, sys.argv[1:])] or sorted(FOLDER.glob("*.ipynb")):
        notebook = execute(path)
        nbformat.write(notebook, path)
        for cell in notebook.cells:
            if "readme" in cell.metadata.get("tags", ()):
                picture = base64.b64decode(cell.outputs[-1].data["image/png"])
                (FOLDER.parent / "docs" / "picture.png").write_bytes(picture)
        print("rebuilt", path.name)


if __name__ == "__main__":
    main()
