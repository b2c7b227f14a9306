"""The float64 copies of torch's memory, which its twins compute on. This module imports torch."""

import dataclasses

import torch

from jaxgrad._bridge.torch_internals import is_zero_tensor, negated_view
from jaxgrad.parity._float64.operators import wide_dtype

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or is_zero_tensor(tensor))


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether it fills its memory, and is not one of several tensors in a flat buffer."""
    return is_dense(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def flat(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """All of the tensor's memory, as real numbers."""
    return tensor.new_empty(0, dtype=dtype or tensor.dtype.to_real()).set_(tensor.untyped_storage())


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return flat(tensor, _INTEGERS[tensor.dtype.to_real().itemsize])


def _span(tensor: torch.Tensor) -> slice:
    """The stretch of `flat` that the tensor lies in."""
    if not tensor.numel():
        return slice(0)
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    parts = 2 if tensor.is_complex() else 1
    start = int(tensor.storage_offset())
    return slice(parts * start, parts * (start + reach + 1))


@dataclasses.dataclass
class Shadow:
    """The twins of one stretch of memory. All tensors that are views of it share them.

    Attributes:
        dtype: The real memory's.
        flats: One for each twin.
        seen: The real bits, as the last operation left them. They show a write that no operation made.
        is_blank: No operation has written to the memory since it was allocated.
    """

    dtype: torch.dtype
    flats: list[torch.Tensor]
    seen: torch.Tensor
    is_blank: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, flats: list[torch.Tensor]) -> "Shadow":
        return cls(tensor.dtype.to_real(), flats, _bits(tensor).clone())

    def covers(self, tensor: torch.Tensor) -> bool:
        """It does not once the memory has been resized."""
        return self.seen.nbytes == tensor.untyped_storage().nbytes()

    def view(self, tensor: torch.Tensor, twin: int) -> torch.Tensor:
        """What stands for `tensor` in that twin."""
        if self.dtype != tensor.dtype.to_real():
            raise TypeError("the bits of a tensor are read as another dtype")
        view = self.flats[twin].new_empty(0, dtype=wide_dtype(tensor.dtype))
        view.set_(self.flats[twin].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        if tensor.is_conj():
            view = view.conj()
        return negated_view(view) if tensor.is_neg() else view

    def note_write(self, tensor: torch.Tensor) -> None:
        span = _span(tensor)
        self.seen[span] = _bits(tensor)[span]
        self.is_blank = False

    def unseen_writes(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Where in `flat` the memory was written past torch's operators, if any of this tensor's was."""
        span = _span(tensor)
        bits = _bits(tensor)
        if self.dtype != tensor.dtype.to_real() or bits[span].equal(self.seen[span]):
            return None
        return bits != self.seen


def fills_alike(tensor: torch.Tensor, twin: torch.Tensor) -> bool:
    """Whether `twin`'s own memory can be the shadow of `tensor`'s, which saves a copy."""
    is_same_layout = twin.stride() == tensor.stride() and not (twin.is_conj() or tensor.is_conj())
    return is_same_layout and is_whole(tensor) and is_whole(twin) and twin.dtype == wide_dtype(tensor.dtype)
