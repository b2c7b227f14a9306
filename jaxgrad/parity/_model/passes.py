"""One pass of a model: what both sides are given, how their results are named, and how a recording holds it.

The keys of the stored pass and of the stored pairing are a format: see docs/formats.md.
"""

import dataclasses
import os
import types
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from jaxgrad._bridge import adapters, layouts
from jaxgrad._bridge.adapters.base import Adapter, Axes
from jaxgrad._bridge.links import Link, Piece, Rows
from jaxgrad._bridge.pairing import Layer, Pairing
from jaxgrad._params import PyTree
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._draws.draw import Draw, draws_from
from jaxgrad.parity._judge.measured import Key, Measured, Results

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


def stored_key(part: Part, mode: str) -> Key:
    return Key(part.name, f"{part.role} in {mode} mode")


Stored = dict[str, Any]


def _stored_rows(rows: Rows) -> tuple[tuple[int, int], ...] | None:
    return None if rows is None else tuple((run.start, run.stop) for run in rows)


def _rows(stored: Any) -> Rows:
    return None if stored is None else tuple(range(start, stop) for start, stop in stored)


def _stored_piece(piece: Piece) -> tuple[Any, ...]:
    layout = piece.layout.name, piece.layout.arguments
    return piece.path, layout, _stored_rows(piece.rows), _stored_rows(piece.into), piece.at, piece.is_added


def _piece(stored: tuple[Any, ...]) -> Piece:
    path, (layout, arguments), rows, into, at, is_added = stored
    return Piece(path, layouts.rebuilt(layout, arguments), _rows(rows), _rows(into), at, is_added)


_AXES = {"SAME": Axes.SAME, "CHANNELS_LAST": Axes.CHANNELS_LAST, "BATCH_FIRST": Axes.BATCH_FIRST}


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    if type(value) is str and os.path.isabs(value):
        return False  # transformers' models know the folder that they were loaded from.
    return type(value) in (bool, int, float, str, type(None))


def _stored_layer(layer: Layer) -> Stored:
    adapter = getattr(layer.adapter, "inner", layer.adapter)  # Without `weight_norm` and the like.
    axes_names = {axes: name for name, axes in _AXES.items()}
    return {
        "twin": layer.counterpart,
        "adapter": next((key for key, known in adapters.BUILT_IN.items() if known is adapter), None),
        "module": {name: value for name, value in vars(layer.module).items() if _is_plain(value)},
        "axes": layer.axes and tuple(axes_names[axes] for axes in layer.axes),
        "is_isolated": layer.is_isolated,
    }


def _layer(stored: Stored) -> Layer:
    return Layer(
        counterpart=stored["twin"],
        adapter=adapters.BUILT_IN.get(stored["adapter"], Adapter()),
        module=types.SimpleNamespace(**stored["module"]),
        axes=stored["axes"] and tuple(_AXES[name] for name in stored["axes"]),
        is_isolated=stored["is_isolated"],
    )


def stored_pairing(pairing: Pairing) -> Stored:
    return {
        "links": [(link.names, list(map(_stored_piece, link.pieces)), link.axis) for link in pairing.links],
        "parameters": pairing.parameters,
        "owners": pairing.owners,
        "layers": {name: _stored_layer(layer) for name, layer in pairing.layers.items()},
        "ignored": pairing.ignored,
    }


def pairing_from(stored: Stored) -> Pairing:
    return Pairing(
        links=[Link(names, tuple(map(_piece, pieces)), axis) for names, pieces, axis in stored["links"]],
        parameters=stored["parameters"],
        owners=stored["owners"],
        layers={name: _layer(layer) for name, layer in stored["layers"].items()},
        ignored=stored["ignored"],
    )


def stored_reference(given: Pass, parts: Iterable[Part]) -> Stored:
    """Return all of a pass but its results, which are the recording's entries."""
    return {
        "given": {
            "inputs": given.inputs,
            "mask": given.mask,
            "cotangents": given.cotangents,
            "draws": [draw.stored() for draw in given.draws],
            "left_out": given.left_out,
        },
        "parts": [(part.role, part.name) for part in parts],
    }


def reference_from(stored: Stored, mode: str, results: Results, stored_trace: Stored | None) -> Recorded:
    fields = stored["given"]
    given = Pass(
        inputs=fields["inputs"],
        mask=fields["mask"],
        cotangents=fields["cotangents"],
        draws=draws_from(fields["draws"]),
        left_out=fields["left_out"],
    )
    parts = {}
    for role, name in stored["parts"]:
        part = Part(role, name)
        parts[part] = results[stored_key(part, mode)]
    return Recorded(mode, given, parts, stored_trace)
