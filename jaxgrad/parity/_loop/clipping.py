"""Seeing how a watched loop clips its gradients, however it is written. This module imports torch.

Between the backward pass and the optimizer's step, a loop may scale its gradients in two ways:

    p.grad /= tokens                     # A factor on the loss would still show afterwards.
    p.grad *= limit / total_norm         # This hides any factor, so the norm itself has to be compared.

The difference is where the number comes from. So `ClippingWatcher` follows what is computed from the
gradients. A sum, a norm or a maximum of those is a *size*, and so is all that is computed from sizes.
Clipping multiplies a gradient by a size, and the gradients with the same multiplier are clipped together.
"""

import collections
import dataclasses
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from jaxgrad.parity._cause.frames import current_frames
from jaxgrad.parity._float64.memory import is_dense
from jaxgrad.parity._float64.operators import Args, Operator, is_inexact, tensors_in
from jaxgrad.parity._io.fields import Seen, WatchedStep
from jaxgrad.parity._judge.numbers import epsilon, wide
from jaxgrad.parity._judge.report import listed
from jaxgrad.parity._judge.tolerances import RESOLUTION, Watching
from jaxgrad.parity._loop.copies import Copier
from jaxgrad.parity._loop.idle_limits import Clip, unreached
from jaxgrad.parity._loop.shadows import PERTURBED, PLAIN

_REDUCTIONS = ("linalg_vector_norm", "norm", "sum", "mean", "max", "amax", "dot", "vdot", "std", "var")
_SCALINGS = ("mul", "div")
_SIZE: frozenset[str] = frozenset()
"""The origin of a size. That of any other tensor is the parameters whose gradients it is computed from."""


def is_called_by(file: str, function: str | None = None) -> bool:
    return any(file in frame.file and function in (None, frame.function) for frame in current_frames())


def _limit_of_clip_grad_norm() -> float:
    """Return the `max_norm` of the call that is running."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_filename.endswith("clip_grad.py") and "max_norm" in frame.f_locals:
            return float(frame.f_locals["max_norm"])
        frame = frame.f_back
    return math.inf


def norm_of(grad: torch.Tensor) -> float:
    dtype = torch.float32 if grad.element_size() < 4 else None
    return float(grad.detach().to_dense().norm(dtype=dtype))


def _memory(tensor: torch.Tensor) -> object:
    return tensor.untyped_storage() if is_dense(tensor) else tensor


def _plain_name(operator: Operator) -> str:
    """Return it without the marks of a list of operands, and of working in place."""
    return operator.name.removeprefix("_foreach_").rstrip("_")


def _operand_pairs(args: Args) -> Iterator[tuple[Any, Any]]:
    """Yield each tensor of a product or a quotient, with the other operand."""
    left, right = args[:2]
    if isinstance(left, list | tuple):
        yield from zip(
            left, right if isinstance(right, list | tuple) else itertools.repeat(right), strict=False
        )
    else:
        yield left, right
        yield right, left


def _is_written_out(number: float) -> bool:
    """Return whether it is a short decimal, a count, or one over such a number."""
    if not number or not math.isfinite(number):
        return True
    return any(math.isclose(x, float(f"{x:.7g}"), rel_tol=1e-13) for x in (number, 1 / number))


class _Norm(NamedTuple):
    """Of one gradient, in the real run and in the two float64 runs. Those are NaN if there are none."""

    real: float
    plain: float = math.nan
    perturbed: float = math.nan


@dataclasses.dataclass
class _Clipping:
    """The gradients that have been multiplied by one size.

    Attributes:
        norms: Of each, just before that.
        total: The norm that `clip_grad_norm_` has computed. None if the loop clips with its own code.
    """

    norms: dict[str, _Norm] = dataclasses.field(default_factory=dict)
    total: Seen | None = None


class ClippingWatcher:
    """Is told of each operation outside the model and its backward passes."""

    def __init__(self, copier: Copier) -> None:
        self.copier = copier
        self._is_measuring = False
        self._idle_limits: dict[str, float] = {}
        """For each parameter, the least limit of a `clip_grad_norm_` that has left its gradient as it was."""
        self._ever_clipped: set[str] = set()
        self.idle_clips: dict[Clip, None] = {}
        self.forget()

    def forget(self) -> None:
        """Begin anew, for the gradients of another step."""
        self._params: dict[str, torch.Tensor] = {}
        self._origins = WeakIdKeyDictionary()
        self._sizes: list[torch.Tensor] = []
        self._has_python_read_a_size = False
        self._latest_total: Seen | None = None
        self._clippings: list[_Clipping] = []
        self._by_multiplier: dict[float | None, _Clipping] = {}
        """Those since the latest backward pass. Under None, the multiplier was not a single number."""
        self._before: dict[int, float] = {}
        """By the `id` of each parameter that has been clipped since then, the norm that its gradient had."""

    def on_gradient(self, name: str, param: torch.Tensor) -> None:
        assert param.grad is not None
        self._params[name] = param
        self._origins[_memory(param.grad)] = frozenset([name])
        self._before.pop(id(param), None)
        self._by_multiplier = {}

    # Following the operations

    def _origin(self, operand: object) -> frozenset[str] | None:
        if isinstance(operand, torch.Tensor):
            return self._origins.get(_memory(operand))
        if isinstance(operand, float) and self._has_python_read_a_size and not _is_written_out(operand):
            return _SIZE
        return None

    def before_operation(self, operator: Operator, args: Args) -> None:
        if not self._params or self._is_measuring or _plain_name(operator) not in _SCALINGS:
            return
        pairs = [(x, by) for x, by in _operand_pairs(args) if self._origin(by) == _SIZE and self._origin(x)]
        if not pairs:
            return
        is_torchs_own = is_called_by("clip_grad.py")
        with self.copier.aside():
            for scaled, multiplier in pairs:
                self._note_clipping(self._origins[_memory(scaled)], multiplier, is_torchs_own)

    def after_operation(self, operator: Operator, args: Args, result: Any) -> None:
        if not self._params or self._is_measuring or operator.is_view:
            return
        origins = [origin for origin in map(self._origin, tensors_in(args)) if origin is not None]
        if not origins:
            return
        origin = frozenset().union(*origins)
        if origin == _SIZE:
            self._note_use_of_sizes(operator, result)
        if origin == _SIZE or _plain_name(operator) in _REDUCTIONS:
            self._mark(result, _SIZE)
        elif not operator.name.endswith("_"):  # A moment that takes in a gradient does not become one.
            self._mark(result, origin)

    def _note_use_of_sizes(self, operator: Operator, result: Any) -> None:
        if isinstance(result, float):
            self._has_python_read_a_size = True
        elif operator.name == "linalg_vector_norm":  # `clip_grad_norm_` takes a norm of norms.
            self._latest_total = self.copier.seen(result)

    def _mark(self, result: Any, origin: frozenset[str]) -> None:
        for tensor in tensors_in(result):
            if is_inexact(tensor.dtype):
                self._origins[_memory(tensor)] = origin
                if origin == _SIZE and tensor.numel() == 1 and not tensor.is_complex():
                    self._sizes.append(tensor)

    def _note_clipping(self, names: frozenset[str], multiplier: Any, is_torchs_own: bool) -> None:
        is_one_number = not isinstance(multiplier, torch.Tensor) or multiplier.numel() == 1
        number = float(multiplier) if is_one_number else None
        if number == 1:  # The norm is below the limit, so nothing is hidden.
            self._note_idle_limit(names, _limit_of_clip_grad_norm() if is_torchs_own else math.inf)
            return
        if number is None or number > 0:  # Any other factor comes from an overflow.
            self._ever_clipped |= names
        for name in names:
            param = self._params[name]
            if id(param) in self._before or param.grad is None:
                continue
            if number not in self._by_multiplier:
                self._by_multiplier[number] = _Clipping(total=self._latest_total if is_torchs_own else None)
                if number is not None:
                    self._clippings.append(self._by_multiplier[number])
            norm = self._norm(param.grad, in_float64=not is_torchs_own)
            self._by_multiplier[number].norms[name] = norm
            self._before[id(param)] = norm.real

    def _note_idle_limit(self, names: frozenset[str], limit: float) -> None:
        if limit < math.inf and self._latest_total is not None:
            self.idle_clips[limit, float(wide(self._latest_total.real))] = None
        for name in names:
            self._idle_limits[name] = min(limit, self._idle_limits.get(name, math.inf))

    def unreached_limits(self) -> list[str]:
        """Return a line for `unchecked` on each limit that has clipped nothing, so the port may lack it."""
        by_limit = collections.defaultdict(list)
        for name, limit in self._idle_limits.items():
            if name not in self._ever_clipped and limit < math.inf:
                by_limit[limit].append(name)
        lines = []
        for limit, names in by_limit.items():
            subject = listed(names) if self._ever_clipped or len(by_limit) > 1 else "the gradients"
            lines.append(f"the clipping of {subject} {unreached(limit)}")
        return lines

    def _norm(self, grad: torch.Tensor, in_float64: bool) -> _Norm:
        shadows = self.copier.float64
        if shadows is None or not in_float64:
            return _Norm(norm_of(grad))
        plain, perturbed = (np.linalg.norm(wide(shadows.read(grad, run))) for run in (PLAIN, PERTURBED))
        return _Norm(norm_of(grad), float(plain), float(perturbed))

    # What an optimizer's step has got

    def take(self, phase: WatchedStep, params: Mapping[str, torch.Tensor]) -> None:
        """Write into the phase how the gradients of an optimizer that has just stepped were clipped."""
        self._is_measuring = True
        try:
            has_changed = {name: self._take_norm(phase, name, param) for name, param in params.items()}
            for clipping in [x for x in self._clippings if not x.norms.keys().isdisjoint(params)]:
                self._clippings.remove(clipping)
                # An optimizer or a log may divide a gradient by its size too, but only a copy of it.
                if clipping.total is not None:
                    phase.clipped_from.append(clipping.total)
                elif any(map(has_changed.get, clipping.norms)) and self._was_by_their_norm(clipping):
                    phase.clipped_from.append(_total_of(clipping))
        finally:
            self._is_measuring = False

    def _take_norm(self, phase: WatchedStep, name: str, param: torch.Tensor) -> bool:
        """Note the norm before clipping, which is after any other scaling. Return whether it was clipped."""
        if param.grad is None:
            return False
        now = norm_of(param.grad)
        phase.norms[name] = self._before.get(id(param), now)
        return phase.norms[name] != now

    def _was_by_their_norm(self, clipping: _Clipping) -> bool:
        """Return whether the loop has computed their Euclidean norm, as a whole or one by one."""
        if not self._sizes:
            return False
        sizes = np.array([float(size) for size in self._sizes])
        dtype = str(max((x.dtype for x in self._sizes), key=lambda x: torch.finfo(x).eps))
        tolerance = min(Watching.NORM_ROUNDINGS * epsilon(dtype.removeprefix("torch.")), 2 * RESOLUTION)

        def was_computed(norm: float) -> bool:
            return any(np.isclose(sizes, x, tolerance, 0).any() for x in (norm, norm**2))

        norms = [norm.real for norm in clipping.norms.values()]
        return was_computed(math.hypot(*norms)) or all(map(was_computed, norms))


def _total_of(clipping: _Clipping) -> Seen:
    real, plain, perturbed = (math.hypot(*norms) for norms in zip(*clipping.norms.values(), strict=True))
    if math.isnan(plain):
        return Seen(np.array(real))
    return Seen(np.array(real), np.array(plain), np.array(abs(plain - perturbed)))
