"""The linear form: a loop over chunks of rows, whose logits the backward pass computes again."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from fused_xent._backends.protocol import LOSS_TYPES
from fused_xent._host.chunks import even_chunk_size, most_chunk_rows
from fused_xent._inputs.linear import check_linear_shapes
from fused_xent.jax import _primitives
from fused_xent.jax._groups import Groups
from fused_xent.jax._problem import IGNORED, Loss, gather_last, loss_type, standard_labels


@jax.custom_jvp
def _product(x: Array, kernel: Array, wide_kernel: Array, is_ignored: Array) -> Array:
    """The kernel's gradient goes to its wide copy, so that the chunks add up in float32.

    Nothing reads the values of that copy, so XLA never makes it.
    """
    return jnp.dot(x, kernel, preferred_element_type=wide_kernel.dtype)


def _product_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, kernel, _, is_ignored), (d_x, _, d_kernel, _) = primals, tangents
    logits = _product(*primals)
    # These have the layer's own type, so the products of the backward pass have its speed.
    parts = [] if isinstance(d_x, SymbolicZero) else [jnp.dot(d_x, kernel)]
    if not isinstance(d_kernel, SymbolicZero):
        # An ignored row may hold NaN, which its gradient of 0 would carry into the kernel's.
        parts.append(jnp.dot(jnp.where(is_ignored[..., None], 0, x), d_kernel.astype(x.dtype)))
    return logits, functools.reduce(jnp.add, parts).astype(logits.dtype)


_product.defjvp(_product_jvp, symbolic_zeros=True)


def _in_chunks(
    of_rows: Callable[[Array, Array], Array], hidden: Array, labels: Array, most: int
) -> Array:
    """Along the labels' last axis. The last chunk overlaps, because padding would copy `hidden`."""
    (*others, rows), axis = labels.shape, labels.ndim - 1
    size = even_chunk_size(rows, most) if isinstance(rows, int) else jax.core.min_dim(rows, most)
    count = (rows + most - 1) // most

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_chunk(first: Array) -> Array:
        x, y = (jax.lax.dynamic_slice_in_dim(a, first, size, axis) for a in (hidden, labels))
        return of_rows(x, y)

    # A slice would clamp its own start, but under vmap JAX 0.8 forgets that in the gradient.
    chunks = jax.lax.map(of_chunk, jnp.minimum(size * jnp.arange(count), rows - size))
    losses = jnp.moveaxis(chunks, 0, -2).reshape([*others, count * size])
    row = jnp.arange(rows)
    index = jnp.where(row < (count - 1) * size, row, row + (count * size - rows))
    return gather_last(losses, index, jax.typeof(losses).sharding)


@functools.partial(jax.jit, static_argnames=("ignore_index", "chunk_size"))
def row_losses(
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    loss: Loss,
    ignore_index: int | None,
    chunk_size: int | None,
) -> Array:
    axes = check_linear_shapes(("hidden", "kernel", "bias"), hidden, kernel, bias, class_axis=1)
    if not axes.is_per_row(labels.shape):
        raise ValueError(f"labels must have shape {axes.batch_shape}, got {labels.shape}")
    labels = standard_labels(jnp, labels, ignore_index).reshape(axes.batch_shape)
    if (dtype := jnp.result_type(hidden, kernel)) not in LOSS_TYPES:
        raise TypeError(f"hidden @ kernel must be of a real floating type, got {dtype}")
    wide_kernel = kernel.astype(loss_type(narrow_kernel := kernel.astype(dtype)))
    bias = None if bias is None else bias.astype(wide_kernel.dtype)

    hidden = _primitives.shard_like_both(hidden, labels, -1)
    rows_per_device = most_chunk_rows(axes.classes * wide_kernel.dtype.itemsize)
    groups = Groups(hidden, rows_per_device)
    most = chunk_size or groups.devices * rows_per_device

    def of_rows(x: Array, y: Array) -> Array:
        logits = _product(x.astype(dtype), narrow_kernel, wide_kernel, y == IGNORED)
        if bias is not None:
            logits += jax.lax.broadcast_to_rank(bias, logits.ndim)
        return _primitives.row_losses(logits, y, -1, loss)

    # Chunks save nothing where the logits are no larger than `hidden`.
    is_narrow = chunk_size is None and axes.classes <= len(kernel)
    if is_narrow or (isinstance(labels.size, int) and labels.size <= most):
        # Outside a loop, XLA may then keep the logits and save their second product.
        return jax.checkpoint(of_rows, prevent_cse=chunk_size is not None)(hidden, labels)  # type: ignore[no-any-return]
    if jax.default_backend() == "cpu":
        # There XLA would convert all of a half-typed gradient in order to add a chunk's to it.
        hidden = hidden.astype(wide_kernel.dtype)
    most = max(1, most // math.prod(groups.shape))
    return groups.join(_in_chunks(of_rows, groups.split(hidden), groups.split(labels), most))
