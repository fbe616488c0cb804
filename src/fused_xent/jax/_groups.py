"""Groups of rows that each lie on one device, so that a loop over chunks moves no row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def _reshape(x: Array, axes: list[tuple[int, Any]]) -> Array:
    """Each axis has a length and its explicit mesh axes, which JAX could not infer."""
    shape, spec = zip(*axes, strict=True)
    sharding = jax.typeof(x).sharding.update(spec=jax.P(*spec)) if any(spec) else None
    return jax.lax.reshape(x, shape, out_sharding=sharding)


class Groups:
    """Each batch axis is split into a part that may be sharded, and a rest that is not.

    On explicit mesh axes the type tells the shards. On automatic ones they are not known yet, but
    their number divides both the axis's length and the number of devices. `rows_per_device` bounds
    the groups, since a chunk takes at least one row of each.
    """

    def __init__(self, hidden: Array, rows_per_device: int) -> None:
        batch_shape, sharding = hidden.shape[:-1], jax.typeof(hidden).sharding
        self._batch_shape, mesh = batch_shape, sharding.mesh

        def size_of(names: Any) -> int:
            return math.prod(mesh.shape[name] for name in jax.tree.leaves(names))

        self.shape = [size_of(names) for names in tuple(sharding.spec)[:-1]]
        automatic = size_of(mesh.auto_axes)
        self.devices = math.prod(self.shape) * automatic
        for axis, length in enumerate(batch_shape):
            # Without a mesh in sight, `jit` may still be told to shard the first axis.
            possible = jax.device_count() if mesh.empty and axis == 0 else automatic
            if isinstance(length, int):  # It is symbolic in some exports.
                common = math.gcd(length // self.shape[axis], possible)
                room = max(1, rows_per_device * self.devices // math.prod(self.shape))
                self.shape[axis] *= next(
                    n for n in range(min(common, room), 0, -1) if common % n == 0
                )
        self._within = [n // groups for n, groups in zip(batch_shape, self.shape, strict=True)]
        self._axes = range(0, 2 * len(batch_shape), 2), range(len(batch_shape))

    def split(self, x: Array) -> Array:
        """From the batch axes to those of the groups, and one for the rows of a group."""
        count, spec = len(self.shape), tuple(jax.typeof(x).sharding.spec)
        others = list(zip(x.shape[count:], spec[count:], strict=True))
        groups = list(zip(self.shape, spec[:count], strict=True))
        pairs = [a for g, n in zip(groups, self._within, strict=True) for a in (g, (n, None))]
        grouped = jnp.moveaxis(_reshape(x, [*pairs, *others]), *self._axes)
        # With a needless axis, XLA would transpose each chunk's gradient before a product.
        needed = [group for group in groups if group[0] > 1]
        return _reshape(grouped, [*needed, (math.prod(self._within), None), *others])

    def join(self, x: Array) -> Array:
        """The inverse of `split`, for one number a row."""
        of_needed = iter(jax.typeof(x).sharding.spec)
        spec = [next(of_needed) if groups > 1 else None for groups in self.shape]
        axes = [*zip(self.shape, spec, strict=True), *((n, None) for n in self._within)]
        paired = jnp.moveaxis(_reshape(x, axes), *reversed(self._axes))
        return _reshape(paired, list(zip(self._batch_shape, spec, strict=True)))
