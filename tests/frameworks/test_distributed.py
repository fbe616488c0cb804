import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        ("torch_adapter/rank_checks.py", 2),
        ("torch_adapter/rank_checks.py", 3),
        ("transformers_adapter/patch_rank_checks.py", 2),
        ("transformers_adapter/deepspeed_rank_checks.py", 2),
    ],
)
def test_on_gloo_ranks(script, ranks, tmp_path, monkeypatch):
    if "transformers" in script:
        pytest.importorskip("peft")
    if "deepspeed" in script and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("DeepSpeed is not installed")  # Importing it would change this process.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [
        sys.executable,
        Path(__file__).parent / script,
        tmp_path / "store",
        str(ranks),
    ]
    workers = [
        subprocess.Popen([*command, str(rank)], stderr=subprocess.PIPE, text=True)
        for rank in range(ranks)
    ]
    errors = [worker.communicate(timeout=240)[1] for worker in workers]
    assert not any(worker.returncode for worker in workers), "\n".join(e[-2500:] for e in errors)
