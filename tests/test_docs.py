"""Runs the examples in the docs and the notebooks."""

import os
import re
import sys
from pathlib import Path

import pytest

import streamshard as ss
from tests.ranks import FORKSERVER_CONTEXT

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"(<!-- not run -->\n)?```python\n(.*?)```", re.DOTALL)


def extract_examples(page):
    return [code for skipped, code in CODE_BLOCK.findall(page.read_text()) if not skipped]


def run_page(page, directory):
    os.chdir(directory)
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    for code in extract_examples(page):
        exec(compile(code, str(page), "exec"), vars(sys.modules["__main__"]))


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    process = FORKSERVER_CONTEXT.Process(target=run_page, args=(page, tmp_path))
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", CODE_BLOCK.sub("", page.read_text()))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_api_page_has_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in ss.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
@pytest.mark.slow
def test_notebooks_run_and_produce_plots(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
