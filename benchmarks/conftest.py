import ctypes
import gc
import time
from pathlib import Path

import pytest

SECONDS = 1.5  # of timing for each entry, in at least LEAST_ROUNDS rounds unless one takes 10 s
LEAST_ROUNDS = 5


def _resident(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def _release_free_pages():
    ctypes.CDLL(None).malloc_trim(0)


def peak_mib(call):
    """How far one call raises the process's resident memory. Needs Linux and glibc."""
    gc.collect()
    _release_free_pages()
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    call()
    return max(0, _resident("VmHWM") - before)


@pytest.fixture
def measure(benchmark):
    """Checks a call's result, then times it as one cell of a table of the report."""

    def run(
        table, row, column, call, check, *, before=None, rounds=LEAST_ROUNDS, large=False, **facts
    ):
        check(call())
        if large:
            facts["peak_mib"] = peak_mib(call)
            # A clean process gets new pages for a large array. Holes that earlier benchmarks left
            # in the heap would hide that cost.
            before = _release_free_pages
        time.sleep(0.3)  # lets the previous contender's threads stop spinning
        for _ in range(3):
            start = time.perf_counter()
            if before:
                before()
            call()
            once = time.perf_counter() - start
            if once > SECONDS:
                break
        rounds = 1 if once > 10 else rounds
        benchmark.group = f"{table}: {row}"
        benchmark.extra_info.update(table=table, row=row, column=column, **facts)

        def call_and_free():
            call()

        benchmark.pedantic(
            call_and_free, setup=before, rounds=min(5000, max(rounds, int(SECONDS / once)))
        )

    return run
