"""Lists of tensors that do arithmetic through torch's foreach functions, so a rule reads like its formula."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torch_ref._internals import (
    foreach_add,
    foreach_add_,
    foreach_addcmul,
    foreach_div,
    foreach_lerp,
    foreach_mul,
    foreach_mul_,
    foreach_sqrt,
)

Scalar = Tensor | float


def guarded_sqrt(x: Tensor) -> Tensor:
    """The exact root, whose derivative at 0 is 0 instead of infinite."""
    return x.masked_fill(x == 0, 1).sqrt().masked_fill(x == 0, 0)


class Tensors:
    """No operation changes its operands, and all are differentiable, also in a scalar that is a tensor."""

    def __init__(self, items: Iterable[Tensor]) -> None:
        self.items = list(items)

    def __add__(self, other: "Tensors | Scalar") -> "Tensors":
        if isinstance(other, Tensor):
            return self.map(lambda x: x + other)
        return Tensors(foreach_add(self.items, _operand(other)))

    def __mul__(self, other: "Tensors | Scalar") -> "Tensors":
        if isinstance(other, Tensor):
            return self.map(lambda x: x * other)
        return Tensors(foreach_mul(self.items, _operand(other)))

    def __truediv__(self, other: "Tensors") -> "Tensors":
        return Tensors(foreach_div(self.items, other.items))

    def divide_by_root(self, square: "Tensors", eps: Scalar, weight: Scalar) -> "Tensors":
        """`weight * self / (sqrt(square) + eps)`. Outside autograd it needs just one new tensor each."""
        if torch.is_grad_enabled() or isinstance(eps, Tensor) or isinstance(weight, Tensor):
            return self / (square.sqrt() + eps) * weight
        result = foreach_sqrt(square.items)
        foreach_add_(result, eps)
        for numerator, out in zip(self.items, result, strict=True):
            torch.div(numerator, out, out=out)
        if weight != 1:
            foreach_mul_(result, weight)
        return Tensors(result)

    def map(self, fn: Callable[..., Tensor], *others: "Tensors") -> "Tensors":
        return Tensors(map(fn, self.items, *(other.items for other in others)))

    def add_scaled(self, other: "Tensors", weight: Scalar) -> "Tensors":
        if isinstance(weight, Tensor):
            return self + other * weight
        return Tensors(foreach_add(self.items, other.items, alpha=weight))

    def add_square(self, other: "Tensors", weight: Scalar) -> "Tensors":
        if isinstance(weight, Tensor):
            return self + other * other * weight
        return Tensors(foreach_addcmul(self.items, other.items, other.items, weight))

    def lerp(self, other: "Tensors", weight: Scalar) -> "Tensors":
        if isinstance(weight, Tensor):
            return self.add_scaled(other.add_scaled(self, -1.0), weight)
        return Tensors(foreach_lerp(self.items, other.items, weight))

    def maximum(self, other: "Tensors") -> "Tensors":
        return self.map(torch.maximum, other)

    def sqrt(self) -> "Tensors":
        if any(x.requires_grad for x in self.items):
            return self.map(guarded_sqrt)
        return Tensors(foreach_sqrt(self.items))


def _operand(other: "Tensors | float") -> Any:
    return other.items if isinstance(other, Tensors) else other
