"""Following each of torch's draws until it meets the data. This module imports torch.

For `x * torch.floor(0.9 + torch.rand_like(x))` this notes the threshold 0.1, which has to be the port's too,
and a few elements of `x`, which help to pair the draw with one of JAX's.
"""

import contextlib
import dataclasses
import functools
import math
import operator as python
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from jaxgrad._bridge.tensors import to_numpy
from jaxgrad.parity._draws.draw import Draw, integer_cuts, samples_of
from jaxgrad.parity._draws.outcomes import MOST_BRANCHES
from jaxgrad.parity._float64.memory import is_dense
from jaxgrad.parity._float64.operators import Operator, tensors_in

Aside = Callable[[], contextlib.AbstractContextManager[None]]
Ends = tuple[float, float]
"""What a shift and a scale have made of the standard values 0 and 1."""

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_READS = ("_local_scalar_dense", "is_nonzero")
_CLIPS = ("clamp", "clamp_min", "clamp_max", "hardtanh", "relu", "abs", "maximum", "minimum", "fmax", "fmin")
_ORDERINGS = ("lt", "le", "gt", "ge")
_SELECTIONS = ("where", "masked_fill", "index_put")
_JOINS = ("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor", "mul")
_COPIES = ("_to_copy", "clone")
_ROUNDINGS = {"floor": 0.0, "ceil": 0.0, "trunc": 0.0, "round": 0.5}  # Where between two integers each jumps.
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "add": python.add,
    "sub": python.sub,
    "rsub": lambda x, other: other - x,
    "mul": python.mul,
    "div": python.truediv,
}


def compact(x: torch.Tensor | float) -> np.ndarray:
    """Return a parameter as an array of its own, or as one number if all its elements are equal."""
    array = np.array(to_numpy(x.double())) if torch.is_tensor(x) else np.array(float(x))
    return np.array(array.flat[0]) if array.size and (array == array.flat[0]).all() else array


class _Derived(NamedTuple):
    """Memory that is computed from one draw alone. It has `ends` while it is only shifted and scaled."""

    draw: Draw
    ends: Ends | None = None

    def note_comparison(self, name: str, threshold: np.ndarray) -> None:
        assert self.ends is not None
        at_0, at_1 = self.ends
        standard = (threshold - at_0) / (at_1 - at_0)
        if self.draw.distribution == "uniform" and name not in ("eq", "ne"):
            _note_probability(self.draw, np.asarray(standard))
        elif self.draw.distribution == "integer" and not standard.ndim and np.isfinite(standard):
            _note_integer_cuts(self.draw, name, float(standard))


def _note_probability(draw: Draw, probability: np.ndarray) -> None:
    if probability.ndim:
        with contextlib.suppress(ValueError):  # Each element is compared with several thresholds.
            draw.parameters.setdefault("probability", np.broadcast_to(probability, draw.shape).copy())
        return
    if 0 < probability < 1:
        if not draw.cuts:  # It replaces a threshold that no value can be on the other side of.
            draw.parameters["probability"] = probability
        draw.cuts = tuple(sorted({*draw.cuts, float(probability)}))
    draw.parameters.setdefault("probability", probability)


def _note_integer_cuts(draw: Draw, comparison: str, threshold: float) -> None:
    cuts = {*draw.cuts, *integer_cuts(comparison, threshold)}
    low, high = draw.parameters["low"], draw.parameters["high"]
    draw.cuts = tuple(sorted(float(cut) for cut in cuts if low < cut < high))


def _watched_type(plain: type, derived: _Derived) -> type:
    """Return a subclass of `int` or `float`, whose numbers note what Python compares them with."""

    def comparison(name: str) -> Callable[[float, Any], Any]:
        def compare(self: float, other: Any) -> Any:
            if isinstance(other, int | float):
                derived.note_comparison(name, np.array(float(other)))
            return getattr(python, name)(plain(self), other)

        return compare

    methods: dict[str, Any] = {f"__{name}__": comparison(name) for name in _COMPARISONS}
    methods |= {"__hash__": plain.__hash__, "__reduce_ex__": lambda self, protocol: (plain, (plain(self),))}
    return type(plain.__name__, (plain,), methods)


def _watched(values: Any, derived: _Derived) -> Any:
    """Return an equal number, or equal lists of numbers, that note what Python compares them with."""
    watched_types = {plain: _watched_type(plain, derived) for plain in (int, float)}

    def convert(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(convert, x))
        return watched_types[type(x)](x) if type(x) in watched_types else x

    return convert(values)


@dataclasses.dataclass
class _Item:
    """Stands in for the `item` method of one tensor. An operator's own result cannot be a watched number."""

    tensor: torch.Tensor
    derived: WeakIdKeyDictionary

    def __call__(self) -> float:
        number = torch.Tensor.item(self.tensor)
        derived = self.derived.get(self.tensor.untyped_storage())
        return number if derived is None or derived.ends is None else _watched(number, derived)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (torch.Tensor.item, self.tensor)


class Uses:
    """Notes in each `Draw` what the code does with it."""

    def __init__(self, aside: Aside) -> None:
        self.aside = aside
        self._derived = WeakIdKeyDictionary()
        self._with_item: list[torch.Tensor] = []

    def begin(self, draw: Draw, result: torch.Tensor) -> None:
        ends: Ends | None = (0.0, 1.0)
        if draw.distribution == "uniform":
            shift, scale = draw.scaling or (0.0, 0.0)
            ends = (shift, shift + scale) if scale else None
        elif draw.distribution not in ("integer", "bernoulli"):
            ends = None
        self._mark([result], _Derived(draw, ends))

    def let_go(self) -> None:
        """Take all that this has attached to tensors off them again."""
        while self._with_item:
            vars(self._with_item.pop()).pop("item", None)

    def note_read(self, tensor: torch.Tensor, values: Any) -> Any:
        """Python has taken these values from the tensor. Return them, watched if that is possible."""
        derived = self._derived.get(tensor.untyped_storage()) if is_dense(tensor) else None
        if derived is None:
            return values
        if derived.draw.is_data and derived.draw.distribution != "uniform":
            return values  # A loop reads the indices of its batch in this way.
        derived.draw.is_branch |= not derived.draw.is_data
        if derived.ends is None or derived.draw.distribution == "bernoulli":
            return values
        return _watched(values, derived)

    def _note_paths(self, name: str, args: Any, inputs: list[torch.Tensor], result: Any) -> None:
        """Note it if the operation treats some values of a draw in another way than others."""
        drawn = [x for x in inputs if x.untyped_storage() in self._derived]
        draws = [self._derived[x.untyped_storage()].draw for x in drawn]
        for x, draw in zip(drawn, draws, strict=True):
            if _is_clip(name, draw):
                with self.aside():
                    is_crossed = _are_bounds_crossed(name, args, result)
                draw.has_crossed_clips = is_crossed and (draw.has_crossed_clips or not draw.is_clipped)
                draw.is_clipped = True
            draw.is_condition |= name in _SELECTIONS and x.dtype == torch.bool
            draw.is_condition |= name in _JOINS and len(set(draws)) > 1

    def _mark(self, tensors: Iterable[torch.Tensor], derived: _Derived) -> None:
        for x in filter(is_dense, tensors):
            self._derived[x.untyped_storage()] = derived
            if derived.ends is not None and x.numel() == 1 and derived.draw.distribution != "bernoulli":
                vars(x)["item"] = _Item(x, self._derived)
                self._with_item.append(x)

    def follow(self, operator: Operator, args: Any, kwargs: Any, result: Any, is_data: bool) -> None:
        """Note what an operation does with a draw, if it reads one or something computed from one alone."""
        if not self._derived:
            return
        inputs = list(filter(is_dense, tensors_in((args, kwargs))))
        drawn = next((x for x in inputs if x.untyped_storage() in self._derived), None)
        if drawn is None or not operator.reads_values({}):
            return
        derived = self._derived[drawn.untyped_storage()]
        outputs = tensors_in(result)
        if operator.name in ("t", "transpose", "permute"):
            del self._derived[drawn.untyped_storage()]  # What it meets from here on is in another layout.
            return
        if operator.is_view:
            self._mark(outputs, derived)
            return
        self._note_paths(operator.name.rstrip("_"), args, inputs, result)
        others = [x for x in inputs if x.untyped_storage() not in self._derived]
        with self.aside():
            if self._note_use(operator, args, drawn, outputs):
                self._mark(outputs, _Derived(derived.draw))
            elif any(x.numel() > 1 for x in others):
                _note_operand(derived.draw, others, outputs, is_data)
            else:
                ends = self._ends_after(operator, args, kwargs, drawn)
                self._mark(outputs, _Derived(derived.draw, ends))

    def _note_use(
        self, operator: Operator, args: Any, drawn: torch.Tensor, outputs: list[torch.Tensor]
    ) -> bool:
        """Note it if the operation shows what the draw is for, and return whether it does."""
        derived = self._derived[drawn.untyped_storage()]
        draw = derived.draw
        name = operator.name.rstrip("_")
        if name in _READS:
            draw.is_branch = True
            return True
        if derived.ends is None:
            # One number that decides something is a branch, even if `where` takes it.
            draw.is_branch |= name in _COMPARISONS and draw.values.size == 1
            return False
        if draw.distribution == "bernoulli":
            return _note_dropout(draw, operator)
        if name in _COMPARISONS:
            other = args[1] if args[0] is drawn else args[0]
            if draw.distribution == "integer" and torch.is_tensor(other) and other.numel() > 1:
                return False
            derived.note_comparison(name, compact(other))
            return True
        return draw.distribution == "uniform" and _note_rounding(derived, name, outputs)

    def _as_number(self, operand: object) -> float | None:
        """Return None for an operand that is not one real number, or is random itself."""
        if torch.is_tensor(operand):
            if not is_dense(operand) or operand.numel() != 1 or operand.untyped_storage() in self._derived:
                return None
            operand = operand.detach().item()
        return float(operand) if isinstance(operand, int | float) else None

    def _ends_after(self, operator: Operator, args: Any, kwargs: Any, drawn: torch.Tensor) -> Ends | None:
        """Return None unless the operation shifts or scales the draw by a number."""
        ends = self._derived[drawn.untyped_storage()].ends
        name = operator.name.rstrip("_")
        if ends is None or name in _COPIES:
            return ends
        if name == "neg":
            return -ends[0], -ends[1]
        if name not in _ARITHMETIC or kwargs or len(args) != 2:
            return None
        is_first = args[0] is drawn
        other = self._as_number(args[1] if is_first else args[0])
        return None if other is None else _applied(name, ends, other, is_first)


def _is_clip(name: str, draw: Draw) -> bool:
    if draw.distribution != "uniform":
        return name in _CLIPS or name in _ORDERINGS
    # Another distribution of torch's that is made from uniform numbers is replayed as a whole.
    operation = "" if draw.location is None else draw.location.operation
    is_whole = operation.endswith("sample") and not operation.startswith("Uniform.")
    return name in _CLIPS and not is_whole


def _are_bounds_crossed(name: str, args: Any, result: torch.Tensor) -> bool:
    """Return whether the result of a clip shows elements beyond each of its bounds, and others within."""
    if name in _ORDERINGS:
        return bool(result.any() and not result.all())
    bounds = [0] if name == "relu" else [bound for bound in args[1:] if bound is not None]
    if not bounds or not all(isinstance(bound, int | float) for bound in bounds):
        return False
    at_bounds = [result == bound for bound in bounds]
    return all(at.any() for at in at_bounds) and not functools.reduce(python.or_, at_bounds).all()


def _applied(name: str, ends: Ends, other: float, is_first: bool) -> Ends | None:
    """`is_first` says that the draw is the first operand, and `other` the second."""
    if name == "div" and not (is_first and other):
        return None
    apply = _ARITHMETIC[name]
    at_0, at_1 = (apply(end, other) if is_first else apply(other, end) for end in ends)
    return (at_0, at_1) if at_0 != at_1 and math.isfinite(at_0 - at_1) else None


def _note_dropout(mask: Draw, operator: Operator) -> bool:
    """Dropout divides its mask in place. Attention calls it without any function of Python's to name it."""
    if operator.name != "div_" or mask.location is None:
        return False
    mask.location = dataclasses.replace(mask.location, operation="dropout")
    return True


def _note_rounding(derived: _Derived, name: str, outputs: list[torch.Tensor]) -> bool:
    """Return whether the operation rounds. It then has a threshold wherever its result jumps."""
    makes_integers = name == "_to_copy" and not outputs[0].is_floating_point()
    if name not in _ROUNDINGS and not makes_integers:
        return False
    assert derived.ends is not None
    low, high = sorted(derived.ends)
    if high - low <= MOST_BRANCHES:
        for whole in range(math.floor(low), math.ceil(high) + 1):
            derived.note_comparison("lt", np.array(whole + _ROUNDINGS.get(name, 0.0)))
    return True


def _note_operand(draw: Draw, others: list[torch.Tensor], outputs: list[torch.Tensor], is_data: bool) -> None:
    """The draw meets these tensors. Keep a sample of the first one of its own size that it ever meets."""
    if draw.spread is None and outputs:
        draw.spread = outputs[0].numel()
    if draw.operand is not None:
        return
    if is_data and any(x.grad_fn is not None for x in others):
        draw.is_data = False  # What the model has computed is in no batch.
    met = [x for x in others if x.is_floating_point() and x.numel() == draw.values.size]
    if met and not any(y is met[0] for y in outputs):  # An operation in place has overwritten it.
        draw.operand = samples_of(to_numpy(met[0]))


class Reach:
    """Which draws each tensor is computed from, however far back."""

    def __init__(self) -> None:
        self._sources = WeakIdKeyDictionary()
        self._read_by_python: set[Draw] = set()

    def behind(self, tensors: Iterable[torch.Tensor]) -> set[Draw]:
        """Return the draws that these may depend on."""
        return self._read_by_python.union(*map(self._sources_of, tensors))

    def note_read(self, x: torch.Tensor) -> None:
        self._read_by_python |= self._sources_of(x)

    def _sources_of(self, x: torch.Tensor) -> frozenset[Draw]:
        return self._sources.get(x.untyped_storage(), frozenset()) if is_dense(x) else frozenset()

    def note(self, operator: Operator, arguments: Any, result: Any, drawn: Iterable[Draw]) -> None:
        inputs = tensors_in(arguments) if operator.reads_values({}) else []
        sources = frozenset(drawn).union(*map(self._sources_of, inputs))
        if not sources:
            return
        outputs = tensors_in(result)
        if not outputs or not all(map(is_dense, outputs)):
            self._read_by_python |= sources
        for y in filter(is_dense, outputs):
            self._sources[y.untyped_storage()] = sources | self._sources_of(y)
