"""Running a torch model that is on the meta device, on weights that stay on disk.

This module imports torch.
"""

import contextlib
import math
import mmap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from jaxgrad._bridge.disk import Disk, OnDisk
from jaxgrad._bridge.snapshots import ModelState
from jaxgrad._bridge.tensors import dtype_of, named_tensors, shared_tensor, to_numpy, to_tensor
from jaxgrad._bridge.transformers_internals import buffer_initializer
from jaxgrad.parity._float64.memory import is_dense
from jaxgrad.parity._float64.operators import Operator, OperatorMode, tensors_in
from jaxgrad.parity._modules import with_names
from jaxgrad.parity._pipeline import undone_by


class Streaming(OperatorMode):
    """Gives a weight's pages back to the system after each operation on it. The file still has them.

    Attributes:
        weights: Each tensor of the model, on disk, by its name.
        tensors: Those that are mapped from there.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[str, Any] = {}
        self.tensors: list[torch.Tensor] = []
        self._pages: dict[int, mmap.mmap] = {}

    def mapped(self, kept: OnDisk) -> torch.Tensor:
        pages = kept.disk.mapped(kept.offset, kept.nbytes)
        tensor = shared_tensor(np.frombuffer(pages, kept.dtype).reshape(kept.shape))
        self._pages[tensor.data_ptr()] = pages
        return tensor

    def _pages_of(self, tensors: list[torch.Tensor]) -> list[mmap.mmap]:
        addresses = (x.untyped_storage().data_ptr() for x in tensors if is_dense(x))
        return [self._pages[address] for address in addresses if address in self._pages]

    def handle(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if self._pages_of(operator.written(args, kwargs)):
            raise ValueError(
                "the model writes to its own weights, so it cannot run from a checkpoint: load it"
            )
        result = operator.func(*args, **kwargs)
        for pages in self._pages_of(tensors_in((args, kwargs))):
            pages.madvise(mmap.MADV_DONTNEED)
        return result


def _computed_buffer(model: torch.nn.Module, name: str) -> None:
    """No checkpoint has a buffer such as the rotary frequencies. transformers can compute it again."""
    layer, _, own = name.rpartition(".")
    module = model.get_submodule(layer)
    blank = math.nan if getattr(module, own).is_floating_point() else -1
    siblings = [key for key, x in module.named_buffers(recurse=False) if x.is_meta]
    for key in siblings:
        setattr(module, key, torch.full_like(getattr(module, key), blank, device="cpu"))
    around = (m for prefix, m in model.named_modules() if name.startswith(prefix))
    initializers = list(filter(None, map(buffer_initializer, around)))
    if initializers and not list(module.parameters(recurse=False)):
        initializers[-1](module)
    for key in siblings:
        if getattr(module, key).isnan().any() or (getattr(module, key) == blank).all():
            raise ValueError(
                f"the buffer {layer}.{key} is on the meta device, and the checkpoint does not have it: give "
                "it its values, or make the model under accelerate.init_empty_weights(), which keeps "
                "buffers"
            )


def _stand_in(old: torch.Tensor, kept: OnDisk | np.ndarray, streaming: Streaming) -> torch.Tensor:
    """Return a tensor with these values, to take the place of `old` in the model."""
    if not isinstance(old, torch.nn.Parameter):  # A run may change a buffer.
        return to_tensor(np.asarray(kept))
    if not isinstance(kept, OnDisk):
        return torch.nn.Parameter(to_tensor(kept), old.requires_grad)
    mapped = torch.nn.Parameter(streaming.mapped(kept), old.requires_grad)
    streaming.tensors.append(mapped)
    return mapped


def _load(model: torch.nn.Module, state_dict: Mapping[str, torch.Tensor], streaming: Streaming) -> None:
    disk = Disk()
    for old, names in with_names(named_tensors(model)):
        saved = next((name for name in names if name in state_dict), None)
        if saved is None:
            continue
        kept = disk.keep(np.asarray(to_numpy(state_dict[saved]), dtype_of(old)))
        streaming.weights |= dict.fromkeys(names, kept)
        new = _stand_in(old, kept, streaming)
        for name in names:
            layer, _, last = name.rpartition(".")
            setattr(model.get_submodule(layer), last, new)


@contextlib.contextmanager
def with_weights(model: torch.nn.Module, state_dict: Mapping[str, torch.Tensor]) -> Iterator[Streaming]:
    """Give the model these weights for the block, in its own dtypes. Each is read once, and then mapped."""
    streaming = Streaming()
    with undone_by(ModelState(model, unchanging=named_tensors(model).values()).restore):
        _load(model, state_dict, streaming)
        for name, _ in list(model.named_buffers()):
            if model.get_buffer(name).is_meta:
                _computed_buffer(model, name)
        if missing := [name for name, x in model.named_parameters() if x.is_meta]:
            raise ValueError(f"{missing[0]} is on the meta device, and state_dict does not have it")
        yield streaming
