import pytest

from test_docs import run_docstrings, run_page


@pytest.mark.parametrize(
    ("page", "needs"), [("pytorch", "torch"), ("transformers", "transformers"), ("jax", "keras")]
)
def test_examples(monkeypatch, tmp_path, page, needs):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    pytest.importorskip(needs)
    run_page(f"docs/{page}.md")


@pytest.mark.parametrize("framework", ["torch", "transformers", "jax", "xgboost", "lightgbm"])
def test_docstrings(framework):
    pytest.importorskip(framework)
    run_docstrings(f"fused_xent.{framework}")
