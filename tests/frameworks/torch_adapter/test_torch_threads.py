"""The torch adapter uses no more threads than torch may."""

import json
from pathlib import Path

import pytest

from support import run_python

pytest.importorskip("torch")

# A pool never shrinks, so each count is taken in a process whose pool has not started yet.
SCRIPT = """
    import json, os, sys
    sys.path.insert(0, {folder!r})
    import numpy as np, torch, fused_xent
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch_models import FORMS, eager, problem

    def started_by(call):
        before = set(os.listdir("/proc/self/task"))
        call()
        return len(set(os.listdir("/proc/self/task")) - before)

    def train():
        for form in FORMS:
            model, x, y = problem(form, rows=512, classes=4000)
            eager(model, x, y, upstream=2.0)
            with torch.no_grad():
                model(x, y)
        # A traced graph reaches the kernels as a compiled one does, and needs no compiler threads.
        for graph in graphs:
            graph(x, y)

    def trace(form):
        model, x, y = problem(form, rows=512, classes=4000)
        step = lambda x, y: eager(model, x, y)
        return make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(x, y)

    def on_arrays():
        fused_xent.fused_softmax_xent(np.zeros((512, 4000), np.float32), np.arange(512))

    fused_xent.set_num_threads(1)
    graphs = [trace("cross_entropy"), trace("linear_cross_entropy")]
    fused_xent.set_num_threads(4)
    torch.set_num_threads(2)
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: started_by(train)
    )
    (in_worker,) = loader
    torch.set_num_threads(1)
    counts = dict(worker=in_worker, one=started_by(train), arrays=started_by(on_arrays))
    print(json.dumps(counts | dict(setting=fused_xent.get_num_threads())))
"""


@pytest.fixture(scope="module")
def started():
    done = run_python(SCRIPT.format(folder=str(Path(__file__).parent)))
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def test_no_threads_start_when_torch_has_one(started):
    assert started["one"] == 0


def test_no_threads_start_in_a_data_loader_worker(started):
    assert started["worker"] == 0


def test_calls_on_arrays_keep_their_own_threads(started):
    assert started["setting"] == 4
    assert started["arrays"] > 0
