import pytest

from test_docs import run_page


def test_examples():
    pytest.importorskip("transformers")
    run_page("docs/trainers.md")


def test_the_jax_page(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    for framework in "jax", "keras":
        pytest.importorskip(framework)
    run_page("docs/jax.md")
