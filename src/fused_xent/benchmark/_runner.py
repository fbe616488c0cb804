"""Runs each contender in a process of its own, which can be stopped, and has no other's threads."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Final, NamedTuple

import psutil

import fused_xent
from fused_xent.benchmark._contenders import OURS, Contender, UnsupportedError
from fused_xent.benchmark._timing import time_call
from fused_xent.benchmark._workload import Workload

_SECONDS: Final = 0.2


class Measured(NamedTuple):
    seconds: float  # the median of the rounds
    spread: float | None  # their interquartile range over that, or None for a single one
    error: float
    peak_bytes: int


class NotTimed(NamedTuple):
    reason: str
    is_failure: bool = False


class Outcome(NamedTuple):
    contender: str
    work: Workload
    result: Measured | NotTimed

    def is_our_fault(self) -> bool:
        if not self.contender.startswith(OURS):
            return False
        if isinstance(self.result, NotTimed):
            # The slower backends may be left out, but the default one must be checked.
            return self.result.is_failure or self.contender == OURS
        return self.result.error > self.work.bound()


def measure(contender: Contender, work: Workload, device: str) -> Measured:
    step = contender.make(work, device)
    result = step.call()
    error = 0.0 if step.read is None else max(work.errors(*step.read(result)))
    del result
    peak = step.peak_bytes(step.call)
    times = time_call(step.call, _SECONDS, step.wait)
    if len(times) == 1:
        return Measured(times[0], None, error, peak)
    low, median, high = statistics.quantiles(times, method="inclusive")
    return Measured(median, (high - low) / median, error, peak)


def _serve(
    pipe: Connection,
    contender: Contender,
    works: Sequence[Workload],
    device: str,
    threads: int,
    scratch: str,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops this process.
    # XLA takes its threads from the first. A pool of compilers would leak when it is stopped.
    os.environ.update(PJRT_NPROC=str(threads), TORCHINDUCTOR_COMPILE_THREADS="1")
    for name in "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR":
        os.environ[name] = scratch
    fused_xent.set_num_threads(threads)
    for work in works:
        needed = contender.copies * work.rows * (work.classes + 2) * max(4, work.type.itemsize)
        try:
            if device == "cpu" and needed > psutil.virtual_memory().available:
                raise UnsupportedError(f"would need about {needed / 2**30:.0f} GiB")
            pipe.send(measure(contender, work, device))
        except UnsupportedError as reason:
            pipe.send(NotTimed(str(reason)))
        except Exception as error:  # A peer's failure is a finding, and the others go on.
            first_line = str(error).strip().partition("\n")[0]
            pipe.send(NotTimed(f"{type(error).__name__}: {first_line:.300}", is_failure=True))


@contextlib.contextmanager
def _worker(*arguments: object) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with receiver, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        process = context.Process(target=_serve, args=(sender, *arguments, scratch))
        process.start()
        sender.close()
        try:
            yield receiver
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for compiler in psutil.Process(process.pid).children(recursive=True):
                    compiler.kill()
            process.kill()
            process.join()


def run(
    contender: Contender, works: Sequence[Workload], device: str, threads: int, limit: float
) -> Iterator[Outcome]:
    """One outcome for each workload, each within `limit` seconds."""
    pending = list(works)
    while pending:
        with _worker(contender, pending, device, threads) as pipe:
            is_alive = True
            while pending and is_alive:
                try:
                    is_alive = pipe.poll(limit)
                    result = pipe.recv() if is_alive else NotTimed(f"stopped after {limit:g} s")
                except (EOFError, BrokenPipeError):
                    reason = "its process died, perhaps for lack of memory"
                    is_alive, result = False, NotTimed(reason, is_failure=True)
                yield Outcome(contender.name, pending.pop(0), result)
