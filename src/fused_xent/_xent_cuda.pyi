from fused_xent._backends.protocol import Array, Problem

PARTIAL_SUMS: int

def enqueue(
    problem: Problem,
    device: int,
    stream: int,
    workspace: Array,
    loss: Array,
    normalizer: Array | None,
    grad_scale: Array | None,
    /,
) -> None: ...
