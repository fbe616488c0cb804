"""Runs each page's `python` blocks in order. `py` blocks are fragments, tested in their own way."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_page(name):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / name).read_text("utf-8"))
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize(
    "name", ["README.md", "docs/api.md", "docs/mathematics.md", "docs/sklearn.md"]
)
def test_examples(name):
    run_page(name)


def run_docstrings(name):
    """Each public function and class has an example, but for results and errors."""
    module, runner = importlib.import_module(name), doctest.DocTestRunner()
    for public in module.__all__:
        call = getattr(module, public)
        if callable(call) and not (inspect.isclass(call) and issubclass(call, tuple | Exception)):
            parse = doctest.DocTestParser().get_doctest
            failed, tried = runner.run(parse(call.__doc__, {}, public, None, 0))
            assert tried, f"{public} has no example"
            assert not failed


@pytest.mark.parametrize("name", ["fused_xent", "fused_xent.boosting", "fused_xent.sklearn"])
def test_docstrings(name):
    run_docstrings(name)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./]+)[#)]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
