"""The manual's code and the examples run, without falling back to eager for a fault of ours."""

import logging
import runpy
import sys

import pytest
from pages import RECIPES, ROOT, blocks

from torch_backend._capture import capture, fallback

pytestmark = pytest.mark.filterwarnings("error:restride")

# The recipes need models and processes, and have tests of their own.
MANUAL = sorted({*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")} - {RECIPES})
PAGES = [page for page in MANUAL if blocks(page.read_text("utf-8"))]


@pytest.fixture(autouse=True)
def compiled_graphs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fallback, "_warned", set())
    graphs, compile_graph = [], capture.compile_graph
    monkeypatch.setattr(capture, "compile_graph", lambda *args: graphs.append(compile_graph(*args)) or graphs[-1])
    logger = logging.getLogger("restride")
    level = logger.level
    yield graphs
    logger.setLevel(level)


def test_blocks_are_found():
    page = "a\n```python\nx = 1\n```\n```sh\nls\n```\n- b\n  ```python\n  y = 2\n  ```\n"
    assert blocks(page) == ["\n\nx = 1\n", "\n" * 9 + "y = 2\n"]
    assert ROOT / "docs" / "usage.md" in PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page):
    """A page's blocks run in order, and share their variables."""
    scope = {"__name__": "__main__"}
    for block in blocks(page.read_text("utf-8")):
        exec(compile(block, str(page), "exec"), scope)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_an_example_runs_kernels(script, monkeypatch, capsys, compiled_graphs):
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
    assert any(graph.kernels for graph in compiled_graphs)
