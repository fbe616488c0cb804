import pytest

from support import run_python

OTHERS = "torch, sklearn.linear_model, xgboost, lightgbm"


def test_other_libraries_change_nothing():
    for name in OTHERS.split(", "):
        pytest.importorskip(name)
    show = """
x = 30 * numpy.random.default_rng(0).standard_normal((300, 3000), "float32")
loss, grad = fused_xent.fused_softmax_xent(x, numpy.arange(300))
print(float(loss).hex(), zlib.crc32(grad), fused_xent.get_num_threads())
"""
    orders = "fused_xent", f"{OTHERS}, fused_xent", f"fused_xent, {OTHERS}"
    alone, *others = (run_python(f"import numpy, zlib, {order}{show}").stdout for order in orders)
    assert alone
    assert others == [alone, alone]
