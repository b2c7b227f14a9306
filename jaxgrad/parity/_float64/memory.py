"""The float64 copies of torch's memory, which its float64 runs compute on. This module imports torch."""

import math
import weakref
import zlib
from collections.abc import Collection

import numpy as np
import torch

from jaxgrad._bridge.disk import Disk, OnDisk
from jaxgrad._bridge.tensors import shared_tensor, to_numpy
from jaxgrad._bridge.torch_internals import is_zero_tensor, negated_view
from jaxgrad.parity._float64.operators import wide_dtype
from jaxgrad.parity._memory import trim_heap


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or is_zero_tensor(tensor))


def is_whole(tensor: torch.Tensor) -> bool:
    """Return whether it fills its memory, and is not one of several tensors in a flat buffer."""
    return is_dense(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def flat(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return all of the tensor's memory, as real numbers."""
    return tensor.new_empty(0, dtype=dtype or tensor.dtype.to_real()).set_(tensor.untyped_storage())


def _span(tensor: torch.Tensor) -> slice:
    """Return the stretch of `flat` that the tensor lies in."""
    if not tensor.numel():
        return slice(0)
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    parts = 2 if tensor.is_complex() else 1
    start = int(tensor.storage_offset())
    return slice(parts * start, parts * (start + reach + 1))


_BLOCK = 1 << 16  # So many elements have one checksum.
_PAGED = 1 << 17  # Bytes. A smaller shadow always stays in memory.


def _blocks(span: slice) -> range:
    return range((span.start or 0) // _BLOCK, -(-span.stop // _BLOCK))


def _checksums(tensor: torch.Tensor, blocks: range) -> list[int]:
    size = _BLOCK * tensor.dtype.to_real().itemsize
    memory = flat(tensor, torch.uint8)[blocks.start * size : blocks.stop * size].cpu().numpy()
    return [zlib.crc32(memory[i * size : (i + 1) * size].data) for i in range(len(blocks))]


class Shadow:
    """The float64 copies of one stretch of memory. All tensors that are views of it share them.

    Attributes:
        dtype: The real memory's.
        flats: One for each float64 run. Empty while they are on disk.
        on_disk: Their copies there, unless they have changed since.
        is_blank: No operation has written to the memory since it was allocated.
    """

    def __init__(self, tensor: torch.Tensor, flats: list[torch.Tensor]) -> None:
        self.dtype = tensor.dtype.to_real()
        self.flats = flats
        self.on_disk: list[OnDisk] = []
        self.is_blank = False
        self.device = tensor.device
        self.nbytes = sum(x.nbytes for x in flats)
        self._real_bytes = tensor.untyped_storage().nbytes()
        # Of the real memory, as the last operation left it. They show a write that no operation made.
        self._seen = _checksums(tensor, _blocks(slice(0, self._real_bytes // self.dtype.itemsize)))

    def covers(self, tensor: torch.Tensor) -> bool:
        """It does not once the memory has been resized."""
        return self._real_bytes == tensor.untyped_storage().nbytes()

    def view(self, tensor: torch.Tensor, run: int) -> torch.Tensor:
        """Return what stands for `tensor` in that float64 run."""
        if self.dtype != tensor.dtype.to_real():
            raise TypeError("the bits of a tensor are read as another dtype")
        view = self.flats[run].new_empty(0, dtype=wide_dtype(tensor.dtype))
        view.set_(self.flats[run].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        if tensor.is_conj():
            view = view.conj()
        return negated_view(view) if tensor.is_neg() else view

    def note_write(self, tensor: torch.Tensor) -> None:
        if self.dtype == tensor.dtype.to_real():
            blocks = _blocks(_span(tensor))
            self._seen[blocks.start : blocks.stop] = _checksums(tensor, blocks)
        self.is_blank = False
        self.on_disk = []

    def unseen_writes(self, tensor: torch.Tensor) -> list[slice]:
        """Return where in `flat` this tensor's memory was written past torch's operators."""
        if self.dtype != tensor.dtype.to_real():
            return []
        blocks = _blocks(_span(tensor))
        changed = [
            i for i, now in zip(blocks, _checksums(tensor, blocks), strict=True) if now != self._seen[i]
        ]
        return [slice(i * _BLOCK, (i + 1) * _BLOCK) for i in changed]


class Pager:
    """Keeps the large shadows that were used last in memory, up to `room` bytes, and the others on disk."""

    def __init__(self, room: float) -> None:
        self.room = room
        self._put_away = 0
        self._disk = Disk()
        self._resident: weakref.WeakKeyDictionary[Shadow, None] = weakref.WeakKeyDictionary()

    def use(self, shadow: Shadow) -> Shadow:
        if shadow.nbytes >= _PAGED and self.room < math.inf:
            if not shadow.flats:
                shadow.flats = [shared_tensor(np.asarray(x)).to(shadow.device) for x in shadow.on_disk]
            self._resident.pop(shadow, None)
            self._resident[shadow] = None
        return shadow

    def make_room(self, needed: Collection[Shadow] = ()) -> None:
        """Put away all that exceeds the room, but for those that are `needed` next.

        A view of any other shadow must not be written to after this.
        """
        excess = sum(shadow.nbytes for shadow in {*self._resident, *needed}) - self.room
        for shadow in [shadow for shadow in self._resident if shadow not in needed]:
            if excess <= 0:
                return
            shadow.on_disk = shadow.on_disk or [self._disk.keep(to_numpy(x)) for x in shadow.flats]
            shadow.flats = []
            del self._resident[shadow]
            excess -= shadow.nbytes
            self._put_away += shadow.nbytes
            if self._put_away > self.room:
                self._put_away = 0
                trim_heap()


def fills_alike(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    """Return whether the memory of `copy` can itself be the shadow of `tensor`, which saves making one."""
    is_same_layout = copy.stride() == tensor.stride() and not (copy.is_conj() or tensor.is_conj())
    return is_same_layout and is_whole(tensor) and is_whole(copy) and copy.dtype == wide_dtype(tensor.dtype)
