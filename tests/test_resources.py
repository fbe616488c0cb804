"""Nothing leaks, and running out of memory or threads ends in a result or an exception."""

import sys

import pytest

from support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import gc, resource, sys, numpy as np, fused_xent
from fused_xent import fused_softmax_xent as xent
fused_xent.set_num_threads(3)
def status(field):
    return int(open("/proc/self/status").read().split(field + ":")[1].split()[0])
def allow_only(more_bytes):
    resource.setrlimit(resource.RLIMIT_AS, (1024 * status("VmSize") + more_bytes, -1))
"""


def run(code):
    done = run_python(PRELUDE + code)
    assert done.returncode == 0, done.stderr


def test_a_million_calls_leak_no_memory_references_or_threads():
    run("""
x, y, w, big = np.zeros((4, 3)), np.zeros(4, int), np.ones(3), np.zeros((4, 40000))
def calls(rounds):
    for _ in range(rounds):
        for _ in range(997):
            xent(x, y)
        xent(x, x, weight=w, reduction="none", extras=("hessian", "entropy"))
        xent(big, y)
        try:
            xent(x, y + 5)
        except fused_xent.LabelError:
            pass
def held():
    sys._clear_type_cache()  # It keeps up to 4096 names of attributes that were looked up.
    gc.collect()  # which also empties the free lists
    return status("Threads"), *map(sys.getrefcount, (x, y, w, x.dtype, y.dtype))
calls(20)
before, kilobytes, objects = held(), status("VmRSS"), sys.getallocatedblocks()
calls(1000)
assert held() == before, (held(), before)
assert status("VmRSS") - kilobytes < 1000
assert sys.getallocatedblocks() - objects < 500
""")


@pytest.mark.parametrize("name", ["cpp", "numba"])
def test_no_room_for_a_thread(name):
    run(f"""
x, y = np.random.default_rng(0).normal(size=(900, 1000)), np.arange(900)
fused_xent.set_num_threads(1)
want = fused_xent.cross_entropy(x, y, backend={name!r})
fused_xent.set_num_threads(3)
threads = status("Threads")
allow_only(1 << 20)
assert fused_xent.cross_entropy(x, y, backend={name!r}) == want
assert status("Threads") == threads
""")


@pytest.mark.parametrize("name", ["cpp", "numba"])
def test_no_room_for_scratch(name):
    run(f"""
xent([0.0], 0, backend={name!r})
x = np.ones(1 << 25, "float16")
allow_only(1 << 24)
try:
    xent(x, 0, out=x, backend={name!r})
    sys.exit("it had no room to succeed")
except MemoryError:
    assert x[0] == x[-1] == 1
assert xent([0.0], 0, backend={name!r}).loss == 0
""")
