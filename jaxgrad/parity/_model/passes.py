"""One pass of a model: what both sides are given, and how their results are named.

A backward pass is nearly always linear in its cotangents: for cotangents that are 4096 times as large, each
gradient is too. A gradient clip is not, and it may do nothing for cotangents of the ordinary size. So each
side takes one more backward pass in its real dtypes, with large cotangents of the other sign. If both sides'
gradients just follow that factor, the plain comparison holds for large cotangents as well. Only otherwise is
that pass measured in float64 and compared.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from jaxgrad._bridge.pairing import Pairing
from jaxgrad._params import PyTree
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._draws.draw import Draw
from jaxgrad.parity._judge.keys import WHOLE_MODEL, Key, Kind, model_key
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import largest, scaled, wide
from jaxgrad.parity._judge.rules import is_asked_only_its_formula
from jaxgrad.parity._judge.tolerances import Measuring

T = TypeVar("T")
LARGE_FACTOR = -Measuring.LARGE_COTANGENT
"""A power of two, so that multiplying by it rounds nothing."""

Role = Literal["output", "statistic", "input gradient", "gradient"]
_KINDS: dict[Role, Kind] = {
    "output": Kind.OUTPUT,
    "statistic": Kind.STATISTIC,
    "input gradient": Kind.GRADIENT,
    "gradient": Kind.GRADIENT,
}


class Part(NamedTuple):
    """A result of the whole model, by the name of its output, input or tensor."""

    role: Role
    name: str

    @property
    def kind(self) -> Kind:
        return _KINDS[self.role]

    @property
    def is_gradient(self) -> bool:
        return self.kind is Kind.GRADIENT

    @property
    def is_of_a_layer(self) -> bool:
        """Whether its name is that of a parameter or a buffer."""
        return self.role in ("gradient", "statistic")


def outputs_among(results: Mapping[Part, T]) -> dict[Part, T]:
    return {part: x for part, x in results.items() if part.kind is Kind.OUTPUT}


class Mode(NamedTuple):
    """The conditions of a pass.

    Attributes:
        is_train: The models are in train mode.
        forced_draws: "low" or "high" if some random draws are put on that side of their threshold.
        has_large_cotangents: The cotangents are those of the plain pass times `LARGE_FACTOR`.
    """

    is_train: bool
    forced_draws: str = ""
    has_large_cotangents: bool = False

    @property
    def name(self) -> str:
        """Such as "eval mode"."""
        name = "train mode" if self.is_train else "eval mode"
        if self.forced_draws:
            return f"{name} (with a random draw forced to be {self.forced_draws})"
        return name

    @property
    def conditions(self) -> str:
        """The end of a result's label."""
        if self.has_large_cotangents:
            return f"for a large negated cotangent in {self.name}"
        return f"in {self.name}"

    @property
    def stored_name(self) -> str:
        """Its key in a recording, such as "eval" or "low-draw train"."""
        name = "train" if self.is_train else "eval"
        return f"{self.forced_draws}-draw {name}" if self.forced_draws else name


def part_key(pairing: Pairing, mode: Mode, part: Part) -> Key:
    """Return the key of a result, under the name of the layer that owns it."""
    layer, tensor = pairing.owners[part.name] if part.is_of_a_layer else (WHOLE_MODEL, part.name)
    return model_key(part.kind, layer, tensor, mode.conditions)


@dataclasses.dataclass
class PassInputs:
    """What both sides are given in a pass, with what torch was seen to do in it.

    Attributes:
        inputs: `(args, kwargs)`, in NumPy.
        mask: Where it is false, outputs whose first axes have its shape are left out.
        cotangents: By the name of the output.
        left_out: The outputs that are no tensors.
    """

    inputs: tuple[tuple[PyTree, ...], dict[str, PyTree]]
    mask: np.ndarray | None = None
    cotangents: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    draws: list[Draw] = dataclasses.field(default_factory=list)
    left_out: list[str] = dataclasses.field(default_factory=list)

    def with_large_cotangents(self) -> "PassInputs":
        cotangents = {name: scaled(x, LARGE_FACTOR) for name, x in self.cotangents.items()}
        return dataclasses.replace(self, cotangents=cotangents)

    def mask_for(self, x: np.ndarray | jax.Array) -> np.ndarray | None:
        if self.mask is None or tuple(x.shape[: self.mask.ndim]) != self.mask.shape:
            return None
        return self.mask.reshape(self.mask.shape + (1,) * (len(x.shape) - self.mask.ndim))

    def masked(self, x: np.ndarray) -> np.ndarray:
        mask = self.mask_for(x)
        return x if mask is None else np.where(mask, x, np.zeros((), x.dtype))

    def masked_inside(self, x: np.ndarray) -> np.ndarray:
        """Zero the masked positions of a value inside the model, which may have them on other axes."""
        if self.mask is None or not x.ndim:
            return x
        zero = np.zeros((), x.dtype)
        if self.mask.ndim != 2:
            return self.masked(x)
        batch, length = self.mask.shape
        if len(x) == batch * length and length not in x.shape[1:]:
            return np.where(self.mask.reshape(-1, *[1] * (x.ndim - 1)), x, zero)
        if len(x) % batch == 0:  # The heads may be merged into the batch.
            rows = self.mask.repeat(len(x) // batch, 0)
            for axis in (axis for axis in range(1, x.ndim) if x.shape[axis] == length):
                x = np.where(np.expand_dims(rows, [i for i in range(1, x.ndim) if i != axis]), x, zero)
        return x


def input_name(path_name: str) -> str:
    """`float_leaves(inputs, "")` starts its names with [0] for the args, and [1] for the kwargs."""
    return {"[0]": "inputs", "[1]": "kwargs"}[path_name[:3]] + path_name[3:]


Parts = dict[Part, Measured]


class Reference(Protocol):
    """torch's side of one mode. A live model runs only as far as it is asked to.

    Attributes:
        order: 0 if it has no gradients to give.
    """

    mode: Mode
    given: PassInputs
    order: int

    def real(self, order: int) -> dict[Part, np.ndarray]:
        """Return the plain results. For order 0 those are the outputs and the statistics."""

    def measured(self, order: int, is_far_off: bool = False) -> tuple[Parts, Callable[[], object]]:
        """Return the results with their float64 run, and a function that adds their noise to them.

        `is_far_off` says that the port's are, so that the trace will be needed. One run then gives both.
        """

    def trace(self, order: int) -> Trace | None:
        """Return None if none has been recorded."""

    def is_unrepeatable(self) -> bool:
        """Return whether another run gives other outputs. A recording has that among its draws."""

    def note_seeded_draws(self, draws: list[Draw]) -> None:
        """Set `is_seeded` in these draws of its own. A recording has that already."""

    def is_linear(self) -> bool | None:
        """Return whether its gradients are linear in the cotangents, or None if that is unknown."""

    def with_large_cotangents(self) -> "Reference":
        """Return the same pass for large cotangents. `is_linear` must be known."""


def are_linear(plain: Mapping[Part, np.ndarray], large: Mapping[Part, np.ndarray]) -> bool:
    """Return whether each gradient for the large cotangents is the plain one times their factor."""
    for part, gradient in plain.items():
        if not part.is_gradient:
            continue
        if part not in large or large[part].shape != gradient.shape:
            return False
        with np.errstate(invalid="ignore", over="ignore"):
            expected = LARGE_FACTOR * wide(gradient)
            gap = wide(large[part]) - expected
        # `largest` passes over what is not finite. An overflow, as in float16, is no sign of a clip.
        if largest(gap) > Measuring.LINEAR * largest(expected):
            return False
    return True


def adapt_to_large_cotangents(parts: Parts) -> None:
    """Tell the judge how large these gradients are meant to be, and drop those that have overflowed."""
    for part, result in list(parts.items()):
        if not part.is_gradient:
            continue
        if np.isfinite(wide(result.value)).all():
            formula_only = is_asked_only_its_formula(result.coarsest, is_rescaled=False, is_made_up=True)
            parts[part] = dataclasses.replace(result, unit=abs(LARGE_FACTOR), formula_only=formula_only)
        else:
            del parts[part]
