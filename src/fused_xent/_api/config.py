"""What this installation runs on."""

import importlib.util

from fused_xent import _backends
from fused_xent._backends import xla
from fused_xent._runtime.threads import get_num_threads
from fused_xent._version import __version__


def show_config() -> None:
    """Print the version, the backends, the instruction set, the threads and what JAX runs on.

    >>> from fused_xent import show_config
    >>> show_config()  # doctest: +ELLIPSIS
    fused-xent ...
    threads: ...
    """
    present = _backends.present()
    print(f"fused-xent {__version__}")
    print(f"backends: {', '.join(present + ['triton'] * _backends.has_triton())}")
    print(f"default backend: {present[0]}")
    print(f"instruction set: {_backends.instruction_set()}")
    print(f"threads: {get_num_threads()}")
    if importlib.util.find_spec("jax"):
        print(f"JAX on the CPU: {_jax_backend()}")


def _jax_backend() -> str:
    try:
        reason = xla.why_no_handler()
    except Exception as error:  # A JAX that is broken or too old is a finding of this report.
        return f"unusable ({error})"
    return f"slower JAX operations ({reason})" if reason else "cpp"
