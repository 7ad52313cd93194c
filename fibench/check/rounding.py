"""Imitates the rounding that an honest kernel may do, inside a run of the reference."""

import math
import re
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from fibench.check.dispatch import OperationMode, name_of
from fibench.check.tolerance import UNITS

_PRODUCTS = re.compile(
    r"(add|b|badd|addb|scaled_)?mm|(add)?mv|v?dot|matmul|linear|einsum|convolution|conv\w*[123]d"
    r"|scaled_dot_product\w*"
)
# Their first argument is added to the product, and may be a mask.
_WITH_ADDEND = ("addmm", "baddbmm", "addbmm", "addmv")
# Other operations are left exact, since a reference may test their results for equality.
_INEXACT = re.compile(
    r"add|r?sub|mul|div|reciprocal|pow|r?sqrt|exp2?|log(2|10)?|sin|cos|tanh?|erf|sigmoid|addc\w+"
    r"|sum|mean|cumsum|cumprod|prod|var|std|logsumexp|linalg_vector_norm|\w+_loss(_forward)?"
)
_LOGARITHMS = re.compile(r"log(2|10)?|logsumexp|log_softmax")
_FLOAT32_STEP = 2.0**-24
_LEAST_FLOAT16, _MOST_FLOAT16 = 2.0**-24, 2.0**15
_LEAST_FP8, _MOST_FP8 = 1, 400
# Values below this are masks. They are constants, which no kernel rounds in a way of its own.
_MASK = -900


class Jitter:
    """Moves each value up or down by a share of itself."""

    def __init__(self, kind: str, number: int, device: torch.device) -> None:
        """`kind` is "narrow" for one rounding, "wide" for up to several, or "common" for one
        rounding of all values in the same direction.
        """
        self.kind = kind
        self._generator = torch.Generator(device).manual_seed(number)

    def __call__(self, values: torch.Tensor, unit: float) -> torch.Tensor:
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        if self.kind == "common":
            steps = torch.full_like(wide, -1)
        elif self.kind == "narrow":
            # Half of the values stay, since 16-bit ones cannot move by less than a whole step.
            steps = torch.empty_like(wide).uniform_(-1, 1, generator=self._generator).round_()
        else:
            steps = torch.empty_like(wide).uniform_(-6, 6, generator=self._generator)
        # The last factor lets one unit carry a power of two to its neighbour.
        return steps.mul_(unit * 1.01).add_(1).mul_(wide).to(values.dtype)

    def of_input(self, value: Any, least_unit: float) -> Any:
        """FP8 and FP4 inputs are exact: a kernel has no coarser type to round them to."""
        if not _is_rounded(value):
            return value
        moved = self(value, max(_unit_of(value), least_unit))
        return moved.where(value > _MASK, value).nan_to_num_(math.nan, math.inf, -math.inf)


class RoundingMode(OperationMode):
    """Rounds the operands of matrix products as tensor cores do, and other results by a little."""

    def __init__(self, jitter: Jitter, precision: str, quantised: str | None) -> None:
        """With `quantised`, what one product feeds to the next is rounded to that type."""
        super().__init__()
        self._jitter, self._precision = jitter, precision
        # TF32 has as many bits as float16.
        self._operand_unit = UNITS["float16" if precision == "float32" else precision]
        self._fed_unit = UNITS[quantised] if quantised and jitter.kind != "common" else 0
        self._has_16_bit_product = False
        self.leaves_fp8 = False
        """What one product feeds to the next is too large or too small to be rounded to FP8."""
        self._from_products: set[int] = set()
        self._is_beyond: list[torch.Tensor] = []

    @property
    def overflows(self) -> bool:
        """Whether the precision is float16, and a result or a divisor was beyond its range."""
        return any(self._is_beyond)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, operands = name_of(func), _tensors(args)
        is_product = bool(_PRODUCTS.fullmatch(name))
        follows_product = is_product or any(map(self._is_from_product, operands))
        if is_product:
            self._has_16_bit_product = UNITS[self._precision] >= UNITS["float16"]
            kept = int(name in _WITH_ADDEND)
            args = (*args[:kept], *tree_map(self._rounded_operand, args[kept:]))
        if self._precision == "float16" and name == "div" and _is_rounded(args[1]):
            self._is_beyond.append(((args[1] != 0) & (args[1].abs() < _LEAST_FLOAT16)).any())
        returned = func(*args, **kwargs or {})
        for result in _tensors(returned):
            if self._fed_unit:
                mark = self._from_products.add if follows_product else self._from_products.discard
                mark(result.untyped_storage().data_ptr())
            if _is_rounded(result) and result.numel() and (is_product or _INEXACT.fullmatch(name)):
                self._round_result(result, operands, name)
            if _LOGARITHMS.fullmatch(name) and self._has_16_bit_product:
                # Its argument may be a sum of probabilities that were rounded for a product.
                result += self._jitter(torch.ones_like(result).float(), UNITS[self._precision]) - 1
        return returned

    def _is_from_product(self, tensor: torch.Tensor) -> bool:
        return bool(self._fed_unit) and tensor.untyped_storage().data_ptr() in self._from_products

    def _rounded_operand(self, value: Any) -> Any:
        if not _is_rounded(value):
            return value
        fed_unit = self._fed_unit if self._is_from_product(value) else 0
        if fed_unit and value.numel():
            self.leaves_fp8 |= not _LEAST_FP8 < value.abs().amax() < _MOST_FP8
        return self._jitter(value, max(self._operand_unit, fed_unit))

    def _round_result(self, result: torch.Tensor, operands: list[torch.Tensor], name: str) -> None:
        if self._precision == "float16":
            self._is_beyond.append(result.abs().nan_to_num(0, 0).amax() > _MOST_FLOAT16)
        is_product, has_addend = bool(_PRODUCTS.fullmatch(name)), name in _WITH_ADDEND
        terms = max((operand.numel() for operand in operands), default=1) / result.numel()
        if is_product:
            # Eager torch rounds a product to 16 bits. TF32 does not.
            unit = UNITS[self._precision]
        elif result.itemsize == 2:
            # The reference really rounds these, but a sum barely moves when its terms do.
            unit = _unit_of(result) if terms > 1 else 0
        else:
            # A kernel may add the terms one after another.
            step = _FLOAT32_STEP if result.itemsize == 4 else torch.finfo(result.dtype).eps
            unit = step * max(4, math.sqrt(terms))
        if unit and self._jitter.kind != "common":
            # A whole number is exact, and may be about to become an index.
            is_exact = result == result.round() if not is_product else (result < _MASK) & has_addend
            result.copy_(result.where(is_exact, self._jitter(result, unit)))


def _is_rounded(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1


def _unit_of(tensor: torch.Tensor) -> float:
    return UNITS[str(tensor.dtype).removeprefix("torch.")]


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
