"""Every notebook runs from top to bottom, at a reduced size."""

from pathlib import Path

import nbformat
import pytest
import tiny
from nbclient import NotebookClient

pytestmark = pytest.mark.notebooks
ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
REDUCED = """
MODEL, CONTROLLER, OTHERS = "HuggingFaceTB/SmolLM2-135M-Instruct", "L25/F978", ["L26/F7"]
K, POOL, N, HORIZON, FITTED = 1, 2, 2, 6, 3
INSTRUCTION, PATTERN, EFFORT = "请用中文回答。", "[一-鿿]", 0.02
"""
HOOKED = f"""
import sys
sys.path.append({str(ROOT / "benchmarks")!r})
import tl_window as tw
from common import hooked_transformer
model = hooked_transformer(MODEL)
"""


def execute(path, replace=None):
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += REDUCED
        if replace and "tw.load" in cell.source:
            cell.source = replace
    NotebookClient(notebook, timeout=600).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_as_many_figures_as_it_was_committed_with(path):
    committed = [output for cell in nbformat.read(path, as_version=4).cells for output in cell.get("outputs", ())]
    figures = [
        sum("image/png" in output.get("data", {}) for output in outputs) for outputs in (committed, execute(path))
    ]
    assert figures[0] == figures[1] > 0


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="HookedTransformer needs TransformerLens 3.9")
def test_the_first_notebook_runs_with_a_hooked_transformer():
    assert any("measured cosine" in output.get("text", "") for output in execute(NOTEBOOKS[0], HOOKED))
