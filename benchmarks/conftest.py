import time

import pytest

from common import checker
from fused_xent.benchmark._contenders import OURS, UnsupportedError
from fused_xent.benchmark._timing import plan_rounds, release_free_pages, resident_peak

SECONDS = 1.0  # of timing for each entry


@pytest.fixture
def measure(benchmark):
    """Checks a call's result, then times it as one cell of a table of the report."""

    def run(table, row, column, call, check, *, before=None, rounds=3, large=False, **facts):
        check(call())
        if large:
            facts["peak_mib"] = resident_peak(call) / 2**20
            # A clean process gets new pages for a large array. Holes that earlier benchmarks left
            # in the heap would hide that cost.
            before = release_free_pages
        time.sleep(0.3)  # This lets the previous contender's threads stop spinning.

        def call_and_free():
            call()

        planned, calls, once = plan_rounds(lambda: (before and before(), call()), SECONDS)
        if before:
            planned, calls = planned * calls, 1
        benchmark.group = f"{table}: {row}"
        benchmark.extra_info.update(table=table, row=row, column=column, **facts)
        rounds = 1 if once > 10 else max(rounds, planned)
        benchmark.pedantic(call_and_free, setup=before, rounds=rounds, iterations=calls)

    return run


@pytest.fixture
def measure_step(measure):
    """The same for a Step on its workload."""

    def run(table, row, column, step, work, contender=OURS, **keywords):
        check = checker(work, step.read, contender)
        measure(table, row, column, step.call, check, large=work.nbytes > 2**25, **keywords)

    return run


@pytest.fixture
def measure_contender(measure_step):
    def run(table, row, column, contender, work, **keywords):
        if package := contender.missing_package():
            pytest.skip(f"needs {package}")
        try:
            step = contender.make(work, "cpu")
        except UnsupportedError as reason:
            pytest.skip(str(reason))
        measure_step(table, row, column, step, work, contender.name, **keywords)

    return run
