"""What an update rule consists of."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import check_choice
from jaxgrad._numerics import narrow_value

Number: TypeAlias = Array | float
"""A hyperparameter at the current step. An array broadcasts to the parameter."""
Slots: TypeAlias = dict[str, Array]
Change: TypeAlias = Array | tuple[Array, ...]
"""What a step adds to a parameter. A tuple holds terms that torch adds in separate operations."""
H = TypeVar("H", bound=tuple[Any, ...])


@dataclass(frozen=True)
class Leaf:
    """One parameter as a rule sees it: real, and in float32 or wider.

    Attributes:
        grad: The gradient, after `maximize` and coupled weight decay.
        state: The slots before this step.
        dtype: The parameter's own dtype.
    """

    grad: Array
    state: Mapping[str, Array]
    dtype: np.dtype
    _param: Array | None
    _step: Callable[[], Array]
    _state_dtype: np.dtype
    _rounds_to: DTypeLike = np.float64

    @property
    def param(self) -> Array:
        """The parameter, for a rule with `reads_params=True`."""
        if self._param is None:
            raise ValueError("this rule reads leaf.param, so it needs Rule(..., reads_params=True)")
        return self._param

    @property
    def step(self) -> Array:
        """This parameter's number of steps, this one included, as a float."""
        return self._step()

    def rounded(self, x: Any) -> Any:
        """Round `x` as torch rounds the result of one operation on a parameter in half precision.

        It does nothing for a wider parameter, a wider state or a fused step.
        """
        return narrow_value(x, self._rounds_to)

    def stored(self, x: Array) -> Array:
        """Round `x` to the precision of the state, as torch does after each in-place operation."""
        return narrow_value(x, self._state_dtype, is_stored=True)

    def lerp(self, name: str, target: Array, weight: Number) -> Array:
        """torch's `state[name].lerp_(target, weight)`."""
        return self.stored(self.state[name] + weight * (target - self.state[name]))

    def decay_and_add(self, name: str, decay: Number, term: Array) -> Array:
        """torch's `state[name].mul_(decay).add_(term)`."""
        return self.stored(narrow_value(decay * self.state[name], self._state_dtype) + term)


class Counters(NamedTuple):
    """The state that is one number per parameter, for `Rule.prepare`. It may hold many parameters at once.

    Attributes:
        step: The number of steps, this one included, as a float.
        scalars: The rule's `scalars` before this step.
        dtype: The dtype that the step is computed in.
    """

    step: Array
    scalars: Mapping[str, Array]
    dtype: np.dtype


class Slot(NamedTuple):
    """A piece of state, by default of its parameter's shape.

    Attributes:
        initial: Its first value, or a function that gives it from the hyperparameters.
        axis: An axis on which it has length 1 instead.
        wanted: Whether a parameter with so many dimensions has it.
        shape: Gives its shape from the parameter's, such as `lambda shape: shape[:-1]` for one number a row.
    """

    initial: float | Callable[[Any], Number] = 0.0
    axis: int | None = None
    wanted: Callable[[int], bool] = lambda ndim: True
    shape: Callable[[tuple[int, ...]], tuple[int, ...]] | None = None

    def shape_for(self, param: tuple[int, ...]) -> tuple[int, ...]:
        """Its shape for a parameter of this one."""
        if self.shape is not None:
            return tuple(self.shape(param))
        shape = list(param)
        if self.axis is not None:
            shape[self.axis] = 1
        return tuple(shape)


@dataclass(frozen=True)
class Rule(Generic[H]):
    """An optimizer's arithmetic for one parameter. `from_rule` makes an optax transformation of it.

    Attributes:
        name: For error messages.
        hyper: A `NamedTuple` class with the hyperparameters, `lr` among them.
        step: `step(hyper, leaf)` returns the parameter's change and a dict of its new slots. If torch adds
            several terms to the parameter, and so rounds it between them, the change is a tuple of those.
        slots: The state per element, under torch's keys.
        decay: How `weight_decay` acts: added to the gradient, or as `param *= 1 - lr * weight_decay`.
        reads_params: Whether `step` uses `leaf.param`.
        elementwise: Whether `step` treats each element alone. Say False if it takes a norm or a mean, or
            reads the shape. Such a rule is never packed, and `port` gives it torch's layout.
        prepare: `prepare(hyper, counters)` returns a `NamedTuple` that `step` gets in place of `hyper`, and
            a dict of the new `scalars`. It runs once for all parameters, so bias corrections belong here.
        scalars: The first values of the state that is one number per parameter, given as in `Slot`.
        whole: The hyperparameters that cannot vary by element.
        complex: Whether complex parameters are allowed. Their two parts are stepped as real ones.
        sparse: What a `BCOO` gradient means: an error, the same as a dense one, or that only the stored
            elements change. "rows" adds that the all-zero rows of a dense gradient do not change.
        ndim: The only number of dimensions that a parameter may have.
        torch_step: How the torch optimizer keeps `state["step"]`, or None if it does not.
        torch_starts_empty: Whether it has no state for a parameter until that takes a step.
        wide_state: Whether the state of a parameter in half precision is float32 by default.
        linear_in_lr: Whether a step at half the rate is half as large, and leaves the same state.
    """

    name: str
    hyper: type[H]
    step: Callable[[Any, Leaf], tuple[Change, Slots]]
    slots: Mapping[str, Slot] = field(default_factory=dict)
    _: KW_ONLY
    decay: Literal["coupled", "decoupled"] = "coupled"
    reads_params: bool = False
    elementwise: bool = True
    prepare: Callable[[H, Counters], tuple[Any, Mapping[str, Number]]] | None = None
    scalars: Mapping[str, float | Callable[[H], Number]] = field(default_factory=dict)
    whole: Collection[str] = ()
    complex: bool = True
    sparse: Literal["refused", "dense", "stored", "rows"] = "refused"
    ndim: int | None = None
    torch_step: Literal["tensor", "int"] | None = "tensor"
    torch_starts_empty: bool = True
    wide_state: bool = False
    linear_in_lr: bool = True

    def __post_init__(self) -> None:
        if "lr" not in getattr(self.hyper, "_fields", ()):
            raise TypeError(f"hyper must be a NamedTuple class with the field lr, got {self.hyper!r}")
        if not isinstance(self.slots, Mapping) or not all(isinstance(s, Slot) for s in self.slots.values()):
            raise TypeError(f"slots must be a dict of optim.Slot, got {self.slots!r}")
        if "step" in (*self.slots, *self.scalars):
            raise ValueError("the state's key 'step' is taken: read the count as leaf.step")
        if self.elementwise and any(slot.shape is not None for slot in self.slots.values()):
            raise ValueError("a slot with a shape of its own needs elementwise=False")
        if self.scalars and self.prepare is None:
            raise ValueError("scalars needs prepare, which gives their new values")
        check_choice("decay", self.decay, ("coupled", "decoupled"))
        check_choice("sparse", self.sparse, ("refused", "dense", "stored", "rows"))
        check_choice("torch_step", self.torch_step, ("tensor", "int", None))

    def filled(self, values: Mapping[str, Number]) -> H:
        """`hyper`, from values that may include a `weight_decay` which it does not list."""
        return self.hyper(**{name: values[name] for name in self.hyper._fields})  # type: ignore[attr-defined]
