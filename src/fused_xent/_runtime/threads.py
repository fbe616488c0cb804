"""How many threads a call may use."""

import contextlib
import ctypes
import os

# `joblib.cpu_count` is the same, but gives 1 wherever joblib cannot start processes.
from joblib.externals.loky import cpu_count

from fused_xent._version import __version__

_MOST = 4096


def _default_count() -> int:
    cpus: int = cpu_count()
    own = os.environ.get("FUSED_XENT_NUM_THREADS", "").strip()
    # OpenMP allows a list, one entry for each level of nesting. Its faults are not ours to report.
    cap = own or os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if cap.isdecimal() and int(cap) > 0:
        return min(cpus, int(cap))
    if own:
        raise ValueError(f"FUSED_XENT_NUM_THREADS must be a positive integer, got {own!r}")
    return cpus


count = _default_count()
# The same, for calls that compiled programs make without Python.
native_count = ctypes.c_int(count)


def get_num_threads() -> int:
    """Return the most threads that one call uses.

    >>> from fused_xent import get_num_threads
    >>> get_num_threads() >= 1
    True
    """
    return count


def set_num_threads(n: int) -> None:
    """Set the most threads that one call uses, for the whole process. Results do not change.

    >>> from fused_xent import get_num_threads, set_num_threads
    >>> set_num_threads(1)
    >>> get_num_threads()
    1
    """
    global count
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the number of threads must be an integer, got {n!r}")
    if not 1 <= n <= _MOST:
        raise ValueError(f"the number of threads must be from 1 to {_MOST}, got {n}")
    count = native_count.value = int(n)


with contextlib.suppress(ImportError, AttributeError):  # threadpoolctl is absent, or before 3.2
    import threadpoolctl

    class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "fused_xent"
        filename_prefixes = ("_xent_core",)

        def get_num_threads(self) -> int:
            return count

        def set_num_threads(self, num_threads: int) -> None:
            set_num_threads(min(max(num_threads, 1), _MOST))

        def get_version(self) -> str:
            return __version__

    threadpoolctl.register(_Controller)
