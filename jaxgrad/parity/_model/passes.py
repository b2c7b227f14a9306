"""One forward and backward pass of a model: what both sides are given, and how their results are named."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from jaxgrad._params import PyTree
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._draws.draw import Draw
from jaxgrad.parity._judge.measured import Measured

PartKind = Literal["output", "statistic", "input gradient", "gradient"]


class Part(NamedTuple):
    """A result of the whole model, by the name of its output, input or tensor."""

    role: PartKind
    name: str

    @property
    def is_gradient(self) -> bool:
        return self.role in ("gradient", "input gradient")


@dataclasses.dataclass
class Pass:
    """The given side of a pass, with what torch was seen to do in it.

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

    def mask_for(self, x: Any) -> np.ndarray | None:
        if self.mask is None or tuple(x.shape[: self.mask.ndim]) != self.mask.shape:
            return None
        return self.mask.reshape(self.mask.shape + (1,) * (len(x.shape) - self.mask.ndim))

    def masked(self, x: np.ndarray) -> np.ndarray:
        mask = self.mask_for(x)
        return x if mask is None else np.where(mask, x, np.zeros((), x.dtype))

    def masked_inside(self, x: np.ndarray) -> np.ndarray:
        """`masked`, for a value inside the model, which may have its positions on other axes."""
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
        mode: Such as "train", or "low-draw train" for a pass in which some random draws were forced.
        order: 0 if it has no gradients to give.
    """

    mode: str
    given: Pass
    order: int

    def real(self, order: int) -> dict[Part, np.ndarray]:
        """Return the plain results. For order 0 those are the outputs and the statistics."""

    def measured(self, order: int) -> tuple[Parts, Callable[[], object]]:
        """Return the results with their float64 run, and a function that adds their noise to them."""

    def trace(self, order: int) -> Trace | None:
        """Return None if none has been recorded."""

    def is_unrepeatable(self) -> bool:
        """Return whether another run gives other outputs. A recording has that among its draws."""


@dataclasses.dataclass
class Recorded:
    """A `Reference` from a recording."""

    mode: str
    given: Pass
    parts: Parts
    stored_trace: dict[str, Any] | None

    def __post_init__(self) -> None:
        self.order = int(any(part.is_gradient for part in self.parts))

    def real(self, order: int) -> dict[Part, np.ndarray]:
        return {part: x.value for part, x in self.measured(order)[0].items()}

    def measured(self, order: int) -> tuple[Parts, Callable[[], object]]:
        return {part: x for part, x in self.parts.items() if order or not part.is_gradient}, lambda: None

    def trace(self, order: int) -> Trace | None:
        return Trace.from_stored(self.stored_trace) if self.stored_trace else None

    def is_unrepeatable(self) -> bool:
        return False
