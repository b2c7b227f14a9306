"""Running torch code in float64 without changing it. This module imports torch.

Feeding float64 inputs would not do: the code may cast, close over float32 tensors, or read constants off its
dtype. So it runs as it is, and every operation is repeated on shadows: float64 copies of the tensors' memory.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary

from jaxgrad._bridge.tensors import dtype_of, numpy_dtype, to_numpy, to_tensor
from jaxgrad._bridge.torch_internals import (
    TorchDispatchMode,
    has_out_argument,
    is_zero_tensor,
    named_arguments,
    negated_view,
    written_names,
)
from jaxgrad.parity._float64.dtypes import DtypeUse
from jaxgrad.parity._float64.inputs import constant

Widen = Callable[[np.ndarray], np.ndarray]
_aten = torch.ops.aten
_CASTS = (_aten._to_copy, _aten.copy_, _aten._foreach_copy_)
_MOVES = (*_CASTS, _aten.clone, _aten._unsafe_view, _aten.cat, _aten.stack, _aten.index, _aten.zeros_like)


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _wider(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def _map(fn: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple) and not isinstance(tree, torch.Size):
        return [_map(fn, child) for child in tree]
    if isinstance(tree, dict):
        return {key: _map(fn, child) for key, child in tree.items()}
    return fn(tree)


def _tensors(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _map(lambda x: found.append(x) if isinstance(x, torch.Tensor) else None, tree)
    return found


def _written(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    given = named_arguments(func, args, kwargs)
    return _tensors([given.get(name) for name in written_names(func)])


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or is_zero_tensor(tensor))


def _is_whole(tensor: torch.Tensor) -> bool:
    """Whether it fills its memory, and is not one of several tensors in a flat buffer."""
    return _is_dense(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """All of the tensor's memory, as real numbers."""
    return tensor.new_empty(0, dtype=tensor.dtype.to_real()).set_(tensor.untyped_storage())


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def portable_kernels() -> Iterator[None]:
    """Keep torch from choosing kernels that have no float64."""
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    before = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for backend, was_enabled in zip(backends, before, strict=True):
            backend.enabled = was_enabled


@dataclasses.dataclass
class _Memory:
    dtype: torch.dtype
    """The real dtype of the memory that this shadows."""
    flat: torch.Tensor


class Shadows(TorchDispatchMode):
    """While it is active, torch computes a float64 twin of every tensor.

    Args:
        deliberate: The dtypes that a cast really rounds to, since that rounding is part of the formula.
        shake: Give constants that may have been rounded other values that they may have had.

    Attributes:
        rough: Why some operation has no float64, or empty.
        has_doubts: Whether there is anything for `shake` to do.
    """

    def __init__(self, deliberate: frozenset[np.dtype] = frozenset(), shake: bool = False) -> None:
        super().__init__()
        self.deliberate = deliberate
        self.shake = shake
        self.rough = ""
        self.has_doubts = False
        self.use = DtypeUse()
        self._memories = WeakIdKeyDictionary()
        self._sparse = WeakIdKeyDictionary()
        self._unchanged = WeakIdKeyDictionary()
        """The lazy inputs that no operation has written to, by their memory."""
        self._paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = self._paused
        self._paused = True
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                yield
        finally:
            self._paused = before

    def adopt(self, tensor: torch.Tensor, widen: Widen, lazily: bool = False) -> None:
        """Make `tensor` an input, whose shadow `widen` makes from its values.

        A lazy shadow exists only during an operation, until one writes to it. That is not for tensors that an
        operation may write to without saying so, as batch norm does to its statistics.
        """
        if not _is_float(tensor.dtype):
            return
        self.use.given.add(dtype_of(tensor))
        with self.paused():
            self._pin([tensor])  # A tied tensor is adopted twice.
            if lazily and _is_whole(tensor) and tensor.untyped_storage() not in self._memories:
                self._unchanged[tensor.untyped_storage()] = tensor.detach(), widen
            else:
                self._make(tensor, widen)

    def _make(self, tensor: torch.Tensor, widen: Widen) -> None:
        self._keep(tensor, torch.from_numpy(widen(to_numpy(tensor))).to(tensor.device))

    def _lazy(self, tensors: list[torch.Tensor]) -> set[torch.UntypedStorage]:
        """The memory of those that are lazy inputs."""
        return {
            x.untyped_storage() for x in tensors if _is_dense(x) and x.untyped_storage() in self._unchanged
        }

    def _load(self, tensors: list[torch.Tensor]) -> None:
        for storage in self._lazy(tensors):
            if storage not in self._memories:
                self._make(*self._unchanged[storage])

    def _pin(self, tensors: list[torch.Tensor]) -> None:
        """Keep their shadows from now on, since a write means that they cannot be made again."""
        self._load(tensors)
        for storage in self._lazy(tensors):
            del self._unchanged[storage]

    def _unload(self, tensors: list[torch.Tensor]) -> None:
        for storage in self._lazy(tensors):
            self._memories.pop(storage, None)

    def read(self, tensor: torch.Tensor) -> np.ndarray:
        self.use.given.add(dtype_of(tensor))
        with self.paused():
            self._load([tensor])
            return to_numpy(self._shadow(tensor))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._memories.clear()  # The model's weights live on, and their shadows should not.
        self._unchanged.clear()

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_float(tensor.dtype):
            return tensor.clone()
        value, other = constant(to_numpy(tensor))
        self.has_doubts |= other is not None
        return to_tensor(other if self.shake and other is not None else value).to(tensor.device)

    def _shadow(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_dense(tensor):
            if tensor not in self._sparse:
                self._sparse[tensor] = tensor.detach().to(_wider(tensor.dtype), copy=True)
            return self._sparse[tensor]
        storage = tensor.untyped_storage()
        memory = self._memories.get(storage)
        if memory is None or len(memory.flat) * memory.dtype.itemsize < storage.nbytes():
            memory = self._memories[storage] = _Memory(tensor.dtype.to_real(), self._constant(_flat(tensor)))
        if memory.dtype != tensor.dtype.to_real():
            raise TypeError("the bits of a tensor are read as another dtype")
        view = memory.flat.new_empty(0, dtype=_wider(tensor.dtype))
        view.set_(memory.flat.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        view = view.conj() if tensor.is_conj() else view
        return negated_view(view) if tensor.is_neg() else view

    def _keep(self, tensor: torch.Tensor, shadow: torch.Tensor) -> None:
        if not _is_dense(tensor):
            self._sparse[tensor] = shadow
            return
        storage = tensor.untyped_storage()
        real = tensor.dtype.to_real()
        memory = self._memories.get(storage)
        if memory is None or len(memory.flat) * real.itemsize < storage.nbytes():
            size = storage.nbytes() // real.itemsize
            same_layout = shadow.stride() == tensor.stride() and shadow.dtype == _wider(tensor.dtype)
            is_whole = size == tensor.numel() and not tensor.storage_offset() and not shadow.storage_offset()
            if same_layout and is_whole and not shadow.is_conj():
                self._memories[storage] = _Memory(real, _flat(shadow))
                return
            self._memories[storage] = _Memory(real, _flat(tensor).to(_wider(real), copy=True))
        self._shadow(tensor).copy_(shadow)

    def _widened(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self._shadow(argument)
        return _wider(argument) if isinstance(argument, torch.dtype) else argument

    def _in_float64(self, func: Any, args: Any, kwargs: Any) -> Any:
        wide_args = _map(self._widened, args)
        wide_kwargs = _map(self._widened, kwargs)
        if func.overloadpacket in (_aten._softmax, _aten._log_softmax):
            wide_args[2] = False  # half_to_float
        elif func.overloadpacket.__name__ == "_fused_rms_norm" and [*args, None][3] is None:
            wide_args[3:] = [torch.finfo(torch.promote_types(args[0].dtype, torch.float32)).eps]
        with default_dtype(torch.float64):  # For operations that make floats of integers.
            return func(*wide_args, **wide_kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors((args, kwargs))
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or func is _aten._unsafe_view.default
        if self._paused or func.namespace == "profiler" or (is_view and all(map(_is_dense, inputs))):
            return func(*args, **kwargs)
        if not self._unchanged:
            return self._with_shadow(func, args, kwargs, inputs)
        self._pin(_written(func, args, kwargs))
        self._load(inputs)
        result = self._with_shadow(func, args, kwargs, inputs)
        self._unload(inputs)
        return result

    def _with_shadow(self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        # The shadow goes first, so that it sees what an in-place operation is about to overwrite.
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        try:
            shadow = self._in_float64(func, args, kwargs)
        except Exception:  # Whatever float64 lacks. A true error is raised again by the real call.
            shadow = _MISSING
        if before is not None and not before.equal(torch.get_rng_state()):
            torch.set_rng_state(before)
            shadow = _MISSING
        result = func(*args, **kwargs)
        outputs = _tensors(result)
        self._note_dtypes(func, inputs, outputs)
        if shadow is _MISSING or [x.shape for x in _tensors(shadow)] != [x.shape for x in outputs]:
            self._follow_real(func, args, kwargs, outputs)
            return result
        if not outputs:
            return shadow  # What `.item()` gives.
        for output, twin in zip(outputs, _tensors(shadow), strict=True):
            if func.overloadpacket in _CASTS and self._is_deliberate(output.dtype):
                twin.copy_(twin.to(output.dtype))
            if not any(output is x for x in inputs) or has_out_argument(func):
                self._keep(output, twin)
        return result

    def _is_deliberate(self, dtype: torch.dtype) -> bool:
        return _is_float(dtype) and numpy_dtype(dtype) in self.deliberate

    def _note_dtypes(self, func: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        if func.overloadpacket not in _MOVES:
            self.use.computed.update(dtype_of(x) for x in inputs if _is_float(x.dtype))
        elif func.overloadpacket in _CASTS and _is_float(inputs[-1].dtype):
            self.use.cast.update(
                dtype_of(x) for x in outputs if _is_float(x.dtype) and x.dtype != inputs[-1].dtype
            )

    def _follow_real(self, func: Any, args: Any, kwargs: Any, outputs: list[torch.Tensor]) -> None:
        """Go on from the real results of an operation that has no float64 twin."""
        self.rough = self.rough or f"torch's {func.overloadpacket.__name__} ran only in its own dtype"
        for tensor in outputs + _written(func, args, kwargs):
            memory = self._memories.get(tensor.untyped_storage()) if _is_dense(tensor) else None
            if memory is not None and memory.dtype != tensor.dtype.to_real():
                del self._memories[tensor.untyped_storage()]
            else:
                self._keep(tensor, tensor.detach().to(_wider(tensor.dtype), copy=True))


_MISSING = object()
