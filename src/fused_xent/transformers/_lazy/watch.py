"""Notices that a weight has changed. A fused optimiser or `.data` leaves its version as it was."""

from typing import Final

import torch
from torch import Tensor

_BITS: Final = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Watch:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.detach()
        self._fingerprint: Tensor | None = None

    def _take_fingerprint(self) -> Tensor:
        """The columns' sums of bits show the least change, and the rows' maxima what wraps them."""
        bits = _BITS[self._weight.itemsize]
        return torch.cat(
            [self._weight.view(bits).sum(0, dtype=bits), self._weight.amax(1).view(bits)]
        )

    def is_started(self) -> bool:
        return self._fingerprint is not None

    def start(self) -> None:
        """Until its forward pass ends, nothing is expected to change the weight."""
        if self._fingerprint is None:
            self._fingerprint = self._take_fingerprint()

    def check(self) -> None:
        if self._fingerprint is not None and not self._fingerprint.equal(self._take_fingerprint()):
            raise RuntimeError(
                "these logits are lazy, and the head's weights have changed since their forward "
                "pass: read them earlier, before the optimizer's step"
            )
