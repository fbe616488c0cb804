from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    """The frameworks' deprecations of their own code are not ours to mend."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            for category in "DeprecationWarning", "FutureWarning":
                item.add_marker(pytest.mark.filterwarnings(f"ignore::{category}:(?!fused_xent)"))


@pytest.fixture
def jax_core_at_any_size(monkeypatch):
    """Small problems would take the formulas."""
    monkeypatch.setattr("fused_xent.jax._custom_call._LEAST_LOGITS", 1)
