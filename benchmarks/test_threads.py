"""The pool on few long rows, and on a machine that is doing something else."""

import contextlib
import subprocess
import sys
import time

import numpy as np
import pytest

import fused_xent
from common import THREADS, label
from fused_xent.benchmark._contenders import array_step
from fused_xent.benchmark._workload import Workload


@pytest.fixture(params=["one thread", "all threads"])
def threads(request):
    fused_xent.set_num_threads(1 if request.param == "one thread" else THREADS)
    yield request.param
    fused_xent.set_num_threads(THREADS)


@contextlib.contextmanager
def busy_cores():
    spin = "import time\nend = time.time() + 60\nwhile time.time() < end: pass"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(THREADS - 1)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@pytest.mark.parametrize("shape", [(1, 262144), (3, 1048576)], ids=str)
def test_long_rows(measure_step, shape, threads):
    work = Workload(shape)
    measure_step("threads", label(shape), threads, array_step(work), work)


@pytest.mark.parametrize("shape", [(256, 1000), (8192, 1000)], ids=str)
@pytest.mark.parametrize(
    "load", ["other cores busy", "after a NumPy product", "after a torch product"]
)
def test_contention(measure_step, shape, load, threads):
    work, square = Workload(shape), np.ones((400, 400), np.float32)
    if "torch" in load:
        square = pytest.importorskip("torch").tensor(square)

    def product():
        square @ square

    with busy_cores() if "busy" in load else contextlib.nullcontext():
        before = None if "busy" in load else product
        measure_step(
            "threads",
            f"{label(shape)}, {load}",
            threads,
            array_step(work),
            work,
            before=before,
        )


def test_idle_workers_use_no_cpu():
    time.sleep(1)
    array_step(Workload((8192, 1000))).call()
    start = time.process_time()
    time.sleep(1)
    assert time.process_time() - start < 0.005
