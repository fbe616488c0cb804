"""What this installation runs on."""

from fused_xent import _backends
from fused_xent._runtime.threads import get_num_threads
from fused_xent._version import __version__


def show_config() -> None:
    """Print the version, the backends, the instruction set and the number of threads."""
    present = _backends.present()
    print(f"fused-xent {__version__}")
    print(f"backends: {', '.join(present + ['triton'] * _backends.has_triton())}")
    print(f"default backend: {present[0]}")
    print(f"instruction set: {_backends.instruction_set()}")
    print(f"threads: {get_num_threads()}")
