import re
from pathlib import Path

import nbclient
import nbformat
import pytest

DOCS = Path(__file__).resolve().parents[3] / "docs"


@pytest.mark.parametrize("name", ["1_convolution", "2_fusion_and_attention", "3_auditing_a_model"])
def test_a_notebook_runs_and_shows_something(name):
    notebook = nbclient.execute(nbformat.read(DOCS / f"notebooks/{name}.ipynb", 4), timeout=300)
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert ("INCORRECT" if "audit" in name else "image/svg+xml") in shown


@pytest.mark.parametrize("page", ["python.md", "pytorch.md"])
def test_a_pages_examples_run(page, python):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    results = [python(example) for example in examples if "# needs a GPU" not in example]
    assert results and [result.stderr for result in results if result.returncode] == []
