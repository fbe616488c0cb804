"""The time and the memory of a call."""

import concurrent.futures
import ctypes
import functools
import gc
import platform
import time
from collections.abc import Callable
from typing import Final, TypeAlias

import psutil

Call: TypeAlias = Callable[[], object]

_LEAST_ROUNDS: Final = 5
_SHORTEST_ROUND: Final = 2e-3  # seconds, beside which the clock and a device's wait cost nothing
_SLOW_CALL: Final = 1.0


def no_wait() -> None:
    """For a call whose work is done when it returns."""


def _seconds_per_call(call: Call, calls: int, wait: Call) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (time.perf_counter() - start) / calls


def plan_rounds(call: Call, seconds: float, wait: Call = no_wait) -> tuple[int, int, float]:
    """Warm up. Return the rounds that fill `seconds`, the calls in each, and a call's time."""
    once = _seconds_per_call(call, 1, wait)
    if once > _SLOW_CALL:
        return 1, 1, once
    once = _seconds_per_call(call, 1 + int(_SHORTEST_ROUND / once), wait)
    calls = 1 + int(_SHORTEST_ROUND / once)
    return max(_LEAST_ROUNDS, int(seconds / once / calls)), calls, once


def time_call(call: Call, seconds: float, wait: Call = no_wait) -> list[float]:
    """A call's time in each round. It must have run once before. A slow one is timed once."""
    rounds, calls, once = plan_rounds(call, seconds, wait)
    return [once] if rounds == 1 else [_seconds_per_call(call, calls, wait) for _ in range(rounds)]


@functools.cache
def _trim() -> Callable[[int], object]:
    return ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else lambda _: None


def release_free_pages() -> None:
    """glibc keeps freed memory, in which a large array would seem to cost nothing."""
    _trim()(0)


def resident_peak(call: Call) -> int:
    """The bytes by which a call raises the resident memory, sampled twice a millisecond."""
    process, samples = psutil.Process(), list[int]()

    def sample() -> None:
        while is_running:
            samples.append(process.memory_info().rss)
            time.sleep(5e-4)

    gc.collect()
    release_free_pages()
    before, is_running = process.memory_info().rss, True
    with concurrent.futures.ThreadPoolExecutor(1) as sampler:
        sampler.submit(sample)
        try:
            result = call()
        finally:
            is_running = False
        samples.append(process.memory_info().rss)
    del result
    return max(0, max(samples) - before)


def cuda_peak(call: Call) -> int:
    """The bytes by which a call raises what torch has allocated on the device."""
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
