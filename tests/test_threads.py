"""Equal bits on any thread count, concurrent callers, fork, and the thread controls."""

import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import threadpoolctl

import fused_xent
from support import EXTRAS, WIDTHS, assert_same_bits, batch, check, run_python, soft_targets


@pytest.mark.parametrize(
    "shape", [(150_001, 3), (3001, 200), (41, 20_011), (1, 300_007), (3, 262_144)], ids=str
)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("soft", [False, True])
def test_same_bits_on_any_number_of_threads(xent, shape, dtype, soft):
    logits, labels = batch(*shape, dtype, spread=10)
    targets = soft_targets(shape) if soft else labels
    options = {"sample_weight": soft_targets(shape[0]), "extras": EXTRAS, "z_loss": 1e-3}
    fused_xent.set_num_threads(1)
    want = xent(logits, targets, **options)
    for threads in 2, 7:
        fused_xent.set_num_threads(threads)
        got = xent(logits, targets, **options)
        for name in "loss", "grad", *EXTRAS:
            assert_same_bits(getattr(got, name), getattr(want, name))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("option", [{}, {"softcap": 5.0}, {"label_smoothing": 0.1}], ids=str)
def test_a_row_does_not_depend_on_its_neighbours_or_address(xent, width, dtype, option):
    logits, labels = batch(70, width, dtype)
    options = {"reduction": "none", **option}
    want = xent(logits, labels, **options)
    for row in range(0, 70, 3):
        moved = np.zeros(width + row, dtype)[row:]
        moved[:] = logits[row]
        got = xent(moved, labels[row], out=moved, **options)
        assert_same_bits(got.loss, want.loss[row])
        assert_same_bits(got.grad, want.grad[row])


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("label", "class_weight", "row_weight"),
    [
        (0, 0, 1),
        (0, 1e30, 1),
        (0, np.nan, 1),
        (-100, 1, 1),
        *((1, 1, row_weight) for row_weight in (0, 1e-30, 1e30, np.inf, np.nan)),
    ],
)
def test_a_row_does_not_depend_on_another_rows_label_or_weight(
    xent, width, dtype, label, class_weight, row_weight
):
    logits, labels = batch(20, width, dtype)
    labels, weight, sample_weight = np.maximum(labels, 1), np.ones(width), np.ones(20)
    weight[0] = class_weight
    options = {"reduction": "none", "weight": weight, "sample_weight": sample_weight}
    want = xent(logits, labels, **options)
    labels[0], sample_weight[0] = label, row_weight
    got = xent(logits, labels, **options)
    assert_same_bits(got.loss[1:], want.loss[1:])
    assert_same_bits(got.grad[1:], want.grad[1:])


def test_numba_keeps_no_more_workers_than_it_may_use():
    done = run_python("""
        import threading, numpy as np, fused_xent
        fused_xent.set_num_threads(2)
        logits, labels = np.zeros((6000, 100), "float32"), np.zeros(6000, int)
        for _ in range(2000):
            fused_xent.cross_entropy(logits, labels, backend="numba")
        print(threading.active_count())
    """)
    assert done.stdout.split() == ["2"], done.stderr


def test_concurrent_callers(xent):
    fused_xent.set_num_threads(3)
    problems = [batch(600_000 // width, width, seed=width) for width in WIDTHS]
    wanted = [check(xent, *problem) for problem in problems]
    with ThreadPoolExecutor(6) as pool:
        for i, got in enumerate(pool.map(lambda problem: xent(*problem), problems * 6)):
            assert_same_bits(got.loss, wanted[i % len(WIDTHS)].loss)
            assert_same_bits(got.grad, wanted[i % len(WIDTHS)].grad)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.parametrize(
    "name", [name for name in ("cpp", "numba") if name in fused_xent._backends.present()]
)
def test_fork_during_another_threads_call_and_exit_with_live_workers(name):
    done = run_python(f"""
        import os, signal, threading, numpy as np, fused_xent
        fused_xent.set_num_threads(3)
        x = np.random.default_rng(0).normal(size=(300, 3000))
        call = lambda: fused_xent.fused_softmax_xent(x, np.arange(300), backend={name!r}).loss
        want, stop = call(), threading.Event()
        def keep_calling():
            while not stop.is_set():
                call()
        thread = threading.Thread(target=keep_calling)
        thread.start()
        statuses = []
        for _ in range(15):
            if (pid := os.fork()) == 0:
                signal.alarm(20)
                os._exit(int(call() != want))
            statuses.append(os.waitpid(pid, 0)[1])
        stop.set()
        assert not any(statuses), statuses
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["cpp", "numba"])
@pytest.mark.parametrize("daemon", [False, True])
def test_calls_that_outlast_the_main_thread(name, daemon):
    done = run_python(f"""
        import threading, time, numpy as np, fused_xent
        fused_xent.set_num_threads(2)
        x = np.zeros((600, 1000))
        call = lambda: fused_xent.cross_entropy(x, np.arange(600), backend={name!r})
        def work():
            while {daemon} or threading.main_thread().is_alive():
                call()
            call()
        call()
        threading.Thread(target=work, daemon={daemon}).start()
        time.sleep(0.1)
    """)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("own", "openmp", "cap"),
    [
        ("", "", None),
        ("1", "2", 1),
        ("2", "1", 2),
        ("", "1,4", 1),
        ("999", "", None),
        ("", "many", None),
    ],
)
def test_default_thread_count(own, openmp, cap):
    code = "import fused_xent; print(fused_xent.get_num_threads())"
    done = run_python(code, FUSED_XENT_NUM_THREADS=own, OMP_NUM_THREADS=openmp)
    assert int(done.stdout) == min(joblib.cpu_count(), cap or 999)


@pytest.mark.skipif(sys.platform != "linux", reason="imitates Linux's control groups")
@pytest.mark.parametrize(
    ("quota", "environment", "count"),
    [
        ("250000 100000", {}, 3),
        ("10000 100000", {}, 1),
        ("max 100000", {}, 16),
        ("", {}, 16),
        ("250000 100000", {"OMP_NUM_THREADS": "2"}, 2),
        ("250000 100000", {"FUSED_XENT_NUM_THREADS": "8"}, 3),
        ("250000 100000", {"JOBLIB_MULTIPROCESSING": "0"}, 3),
    ],
)
def test_default_thread_count_keeps_within_the_cpu_quota(quota, environment, count):
    code = f"""
        import builtins, io, os
        path, real_open, real_exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists
        os.cpu_count, os.sched_getaffinity = lambda: 16, lambda _: set(range(16))
        os.path.exists = lambda p: p == path if "/cgroup/" in str(p) else real_exists(p)
        builtins.open = lambda p, *args, **kwargs: (
            io.StringIO({quota!r}) if p == path else real_open(p, *args, **kwargs)
        )
        import fused_xent
        print(fused_xent.get_num_threads())
    """
    done = run_python(code, **{"FUSED_XENT_NUM_THREADS": "", "OMP_NUM_THREADS": ""} | environment)
    assert done.stdout.strip() == str(count), done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's affinity")
def test_default_thread_count_follows_the_affinity():
    done = run_python("""
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import fused_xent
        print(fused_xent.get_num_threads())
    """)
    assert int(done.stdout) == 1


def test_bad_thread_counts_are_refused():
    for count, error in (0, ValueError), (-1, ValueError), (2.0, TypeError), (None, TypeError):
        with pytest.raises(error, match="number of threads"):
            fused_xent.set_num_threads(count)
    assert (
        "FUSED_XENT_NUM_THREADS must be"
        in run_python("import fused_xent", FUSED_XENT_NUM_THREADS="0").stderr
    )


def test_threadpoolctl_sees_and_limits_the_pool():
    fused_xent.set_num_threads(5)
    (pool,) = (info for info in threadpoolctl.threadpool_info() if info["user_api"] == "fused_xent")
    assert pool["num_threads"] == 5
    with threadpoolctl.threadpool_limits(1):
        assert fused_xent.get_num_threads() == 1
    assert fused_xent.get_num_threads() == 5
