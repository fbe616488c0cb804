"""Runs each page's `python` blocks in order. `py` blocks are fragments, tested in their own way."""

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


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./]+)[#)]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
