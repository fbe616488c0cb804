"""The merge stage, which reads no logits."""

import numpy as np

from fused_xent._backends.protocol import STATISTICS, Array
from fused_xent._runtime.float_mode import default_float_mode
from fused_xent._spec.cross_entropy import CrossEntropy


@default_float_mode
def merge(shards: Array, loss: CrossEntropy) -> Array:
    """Turn statistics of shape (shards, rows) into those of the whole rows."""
    rows = np.empty(shards.shape[1], STATISTICS)
    has_top = np.arange(len(shards))[:, None] == shards["max"].argmax(0)
    rows["max"] = shards["max"].max(0)
    below_top, mass, rest = rows["max"] - shards["max"], shards["mass"], shards["rest"]
    totals = (1 + rest) * np.exp(-below_top / loss.temperature)
    rows["rest"] = np.where(has_top, rest, totals).sum(0)
    rows["mass"] = mass.sum(0)
    rows["gap"] = (shards["gap"] + np.where(mass == 0, 0, mass * below_top)).sum(0)
    rows["low_mass"] = np.where(has_top, shards["low_mass"], mass).sum(0)
    rows["top_mass"] = np.where(has_top, shards["top_mass"], 0).sum(0)
    rows["label_logit"] = shards["label_logit"].max(0)
    return rows
