import pytest

from test_docs import run_page


def test_examples():
    for framework in "transformers", "jax":
        pytest.importorskip(framework)
    run_page("docs/trainers.md")
