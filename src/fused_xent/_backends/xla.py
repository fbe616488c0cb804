"""Whether the core's handler in xla_call.h can serve the installed jaxlib."""

import re
from pathlib import Path
from typing import Final

from fused_xent import _backends

# These have the structs of xla_abi.h.
_SERVED_VERSIONS: Final = ((0, 1), (0, 2), (0, 3))


def ffi_version() -> tuple[int, ...]:
    """It must be known beforehand, because a refused handler stops JAX's whole CPU backend."""
    import jax

    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text("utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))


def why_no_handler() -> str:
    """Empty if the handler serves."""
    if "cpp" not in _backends.present():
        return "there is no C++ core"
    if (version := ffi_version()) in _SERVED_VERSIONS:
        return ""
    found, *served = (".".join(map(str, v)) for v in (version, *_SERVED_VERSIONS))
    return f"jaxlib's FFI version is {found or 'unknown'}, and the core serves {', '.join(served)}"
