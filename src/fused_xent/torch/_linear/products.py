"""The three matrix products of a linear layer, with no temporary of the weight's size."""

import itertools
from collections.abc import Iterator
from typing import Final

import numpy as np
import torch
from torch import Tensor

from fused_xent.torch import _private
from fused_xent.torch._kernels import self_check

# Types are converted in blocks of this many elements, and more on a device, where launches cost.
_BLOCK: Final = 1 << 20
# The products of so few classes take less time than a launch.
_FEW_CLASSES: Final = 256
_INSTRUCTIONS: Final = {torch.bfloat16: ("avx512_bf16", "bf16"), torch.float16: ("amx_fp16",)}
_EMULATED_TYPES: Final = tuple(
    dtype for dtype, names in _INSTRUCTIONS.items() if not any(map(_private.cpu_has, names))
)


def chunk_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Without hardware for a half type, a CPU multiplies it many times faster as float32."""
    return torch.float32 if device.type == "cpu" and dtype in _EMULATED_TYPES else dtype


def new_logits(like: Tensor, rows: int, classes: int, dtype: torch.dtype) -> Tensor:
    """A GPU's fast matrix products need each row to begin on a boundary of 16 bytes."""
    step = 16 // dtype.itemsize if like.is_cuda else 1
    stride = (classes + step - 1) // step * step
    return like.new_empty_strided((rows, classes), (stride, 1), dtype=dtype)


def _blocks(matrix: Tensor, is_converted: bool = True) -> list[slice]:
    """Blocks of its rows. On a GPU, those beyond a multiple of 8 are a block of their own."""
    rows, columns = matrix.shape
    step = _BLOCK * (1 if matrix.is_cpu else 64) // max(1, columns) if is_converted else rows
    end = rows
    if matrix.is_cuda and rows > _FEW_CLASSES:
        # One odd class makes cuBLAS's product of all the others five times as slow.
        step, end = max(8, step - step % 8), rows - rows % 8
    firsts = range(0, end, max(1, step))
    return [slice(*ends) for ends in itertools.pairwise([*firsts, end, rows]) if ends[0] < ends[1]]


class Products:
    """The products that involve the weight, whose values are first rounded to `operand_type`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, operand_type: torch.dtype) -> None:
        self.dtype = chunk_type(operand_type, weight.device)
        self._weight, self._operand_type = weight, operand_type
        self._bias = None if bias is None else bias.to(operand_type).to(self.dtype)

    def _parts(self) -> Iterator[tuple[slice, Tensor]]:
        weight = self._weight
        as_it_is = weight.dtype == self._operand_type == self.dtype
        for block in _blocks(weight, not as_it_is):
            yield block, weight[block].to(self._operand_type).to(self.dtype)

    def write_logits(self, x: Tensor, out: Tensor) -> None:
        for block, weight in self._parts():
            if self._bias is None:
                torch.mm(x, weight.T, out=out[:, block])
            else:
                torch.addmm(self._bias[block], x, weight.T, out=out[:, block])

    def input_gradient(self, grad: Tensor) -> Tensor:
        dtype = torch.promote_types(grad.dtype, torch.float32)
        total = grad.new_zeros(len(grad), self._weight.shape[1], dtype=dtype)
        for block, weight in self._parts():
            total += grad[:, block] @ weight
        return total


def _add_half_product(total: Tensor, grad: Tensor, x: Tensor, first: bool) -> None:
    torch.addmm(total, grad.T, x, torch.float32, beta=0 if first else 1, out=total)


def _solve_half_products(device: torch.device) -> None:
    """The sums are whole numbers that float32 holds exactly, and no half type does."""
    grad, x = np.random.default_rng(0).integers(128, size=(2, 67, 35))
    for dtype in torch.bfloat16, torch.float16:
        total = torch.full((35, 35), torch.nan, dtype=torch.float32, device=device)
        left, right = (torch.from_numpy(a).to(dtype).to(device) for a in (grad, x))
        for first in True, False:
            _add_half_product(total, left, right, first)
        self_check.compare("sum", total, 2.0 * np.einsum("rc,rf->cf", grad, x))


HALF_PRODUCTS: Final = self_check.Check("cuBLAS's float32 sum of half types", _solve_half_products)


def _can_sum_halves(device: torch.device) -> bool:
    """cuBLAS can, from Ampere on."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, first: bool) -> None:
    """The first chunk overwrites `total`."""
    is_mixed, device = total.dtype != x.dtype, total.device
    can_mix = is_mixed and total.dtype == torch.float32 and _can_sum_halves(device)
    is_converted = is_mixed and not (can_mix and HALF_PRODUCTS.passes(device))
    for block in _blocks(total, is_converted):
        sums, part = total[block], grad[:, block]
        if is_converted:
            (sums.copy_ if first else sums.add_)(part.T @ x)
        elif is_mixed:
            _add_half_product(sums, part, x, first)
        elif first:
            torch.mm(part.T, x, out=sums)
        else:
            torch.addmm(sums, part.T, x, out=sums)  # FlopCounterMode does not count `addmm_`.


def add_bias_gradient(total: Tensor, grad: Tensor) -> None:
    for block in _blocks(grad):
        total += grad[block].sum(0, dtype=total.dtype)
