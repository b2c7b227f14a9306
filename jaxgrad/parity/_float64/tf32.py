"""Finding out whether torch multiplies float32 tensors in TF32. This module imports torch.

TF32 is float32 with the operands of a product cut to 10 bits. torch's flags only allow it: whether a kernel
uses it depends on the card and on the shapes. So each new kind of product that the flags apply to is run
twice more, once on ones and once with an operand that is larger by less than TF32 can tell. If that changes
nothing, the kernel has dropped those bits.
"""

from collections.abc import Hashable
from typing import Any

import torch

from jaxgrad._bridge.torch_internals import named_arguments
from jaxgrad.parity._float64.operators import Args, Kwargs, Operator, tensors_in
from jaxgrad.parity._judge.measured import Products

_JUST_ABOVE_ONE = 1 + 2**-12
# For each operator that multiplies, one of its factors.
MULTIPLYING = {
    "convolution": "input",
    "convolution_backward": "grad_output",
    "mm": "mat2",
    "addmm": "mat2",
    "bmm": "mat2",
    "baddbmm": "batch2",
    "_cudnn_rnn": "input",
}


def _allowed_tf32(operator: Operator) -> Products | None:
    """Return the setting that allows TF32 for this operator, if one does."""
    cudnn: Any = torch.backends.cudnn
    if operator.name == "_cudnn_rnn":
        return "cudnn_tf32" if cudnn.rnn.fp32_precision == "tf32" else None
    if operator.name.startswith("convolution") and cudnn.enabled:
        return "cudnn_tf32" if cudnn.conv.fp32_precision == "tf32" else None
    return "matmul_tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else None


def _drops_bits(operator: Operator, given: Kwargs) -> bool:
    if operator.name == "_cudnn_rnn":  # Its gates saturate, and so would hide the difference.
        return True
    ones = {name: torch.ones_like(x) if torch.is_tensor(x) else x for name, x in given.items()}
    factor = MULTIPLYING[operator.name]
    plain = tensors_in(operator.func(**ones))
    larger = tensors_in(operator.func(**ones | {factor: ones[factor] * _JUST_ABOVE_ONE}))
    return any(x.any() and x.equal(y) for x, y in zip(plain, larger, strict=True))


class ProductProbe:
    """Is shown the operations of a run.

    Attributes:
        seen: How their float32 products were computed.
    """

    def __init__(self) -> None:
        self.seen: set[Products] = set()
        self._tried: set[Hashable] = set()

    def note(self, operator: Operator, args: Args, kwargs: Kwargs) -> None:
        if operator.name not in MULTIPLYING:
            return
        tensors = tensors_in((args, kwargs))
        if tensors[0].dtype != torch.float32 or any(x.layout != torch.strided for x in tensors):
            return
        setting = _allowed_tf32(operator)
        if setting is None:
            if tensors[0].is_cuda:
                self.seen.add("float32")
            return
        kind = operator.func, tuple((x.shape, x.device) for x in tensors)
        if setting in self.seen or kind in self._tried:
            return
        self._tried.add(kind)
        if _drops_bits(operator, named_arguments(operator.func, args, kwargs)):
            self.seen.add(setting)
            # The other settings fall back on this one, which the Trainer's `tf32=True` sets.
            if torch.backends.fp32_precision == "tf32":  # type: ignore[attr-defined]
                self.seen.add("global_tf32")
