import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("backend", ["jax", "torch", "numpy"])
def test_on_backend(backend, tmp_path):
    """NumPy stands for the backends without an adapter. Keras needs JAX for it."""
    for package in "keras", "torch" if backend == "torch" else "jax":
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    chosen = ["-k", "not OnOurLoss"] if backend == "numpy" else []
    checks = Path(__file__).with_name("keras_checks.py")
    environment = os.environ | {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-m", "pytest", "-n0", checks, *chosen], env=environment, check=True
    )
