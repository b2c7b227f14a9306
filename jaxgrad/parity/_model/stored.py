"""How a recording holds the passes of a model and its pairing. The keys are a format: see docs/formats.md."""

import dataclasses
import os
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxgrad._bridge import adapters, layouts
from jaxgrad._bridge.adapters.base import Adapter, Axes
from jaxgrad._bridge.links import Link, Piece, Rows
from jaxgrad._bridge.pairing import Layer, Pairing
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._draws.draw import Draw, draws_from
from jaxgrad.parity._judge.keys import Key
from jaxgrad.parity._judge.measured import Measured, Results
from jaxgrad.parity._judge.numbers import scaled
from jaxgrad.parity._model.passes import (
    LARGE_FACTOR,
    Mode,
    Part,
    Parts,
    PassInputs,
    adapt_to_large_cotangents,
)

Stored = dict[str, Any]


def _stored_rows(rows: Rows) -> tuple[tuple[int, int], ...] | None:
    return None if rows is None else tuple((run.start, run.stop) for run in rows)


def _rows(stored: Iterable[tuple[int, int]] | None) -> Rows:
    return None if stored is None else tuple(range(start, stop) for start, stop in stored)


def _stored_piece(piece: Piece) -> tuple[Any, ...]:
    layout = piece.layout.name, piece.layout.arguments
    return piece.path, layout, _stored_rows(piece.rows), _stored_rows(piece.into), piece.at, piece.is_added


def _piece(stored: tuple[Any, ...]) -> Piece:
    path, (layout, arguments), rows, into, at, is_added = stored
    return Piece(path, layouts.rebuilt(layout, arguments), _rows(rows), _rows(into), at, is_added)


_AXES = {"SAME": Axes.SAME, "CHANNELS_LAST": Axes.CHANNELS_LAST, "BATCH_FIRST": Axes.BATCH_FIRST}


def _is_plain(value: object) -> bool:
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


def _for_large_cotangents(gradient: Measured) -> Measured:
    """Return what a linear backward pass makes of it. Its noise and its errors are magnitudes."""
    larger = gradient.map(lambda x: scaled(x, abs(LARGE_FACTOR)))
    exact = None if gradient.exact is None else scaled(gradient.exact, LARGE_FACTOR)
    return dataclasses.replace(larger, value=scaled(gradient.value, LARGE_FACTOR), exact=exact)


@dataclasses.dataclass
class Recorded:
    """A `Reference` from a recording.

    Attributes:
        linear: Whether torch's gradients were linear in the cotangents. None if the recording does not say.
        large: If they were not, the pass for large cotangents.
    """

    mode: Mode
    given: PassInputs
    parts: Parts
    stored_trace: Stored | None
    linear: bool | None = None
    large: "Recorded | None" = None

    def __post_init__(self) -> None:
        self.order = int(any(part.is_gradient for part in self.parts))

    def real(self, order: int) -> dict[Part, np.ndarray]:
        return {part: x.value for part, x in self.measured(order)[0].items()}

    def measured(self, order: int, is_far_off: bool = False) -> tuple[Parts, Callable[[], object]]:
        return {part: x for part, x in self.parts.items() if order or not part.is_gradient}, lambda: None

    def trace(self, order: int) -> Trace | None:
        return Trace.from_stored(self.stored_trace) if self.stored_trace else None

    def is_unrepeatable(self) -> bool:
        return False

    def note_seeded_draws(self, draws: list[Draw]) -> None:
        pass

    def is_linear(self) -> bool | None:
        return self.linear

    def with_large_cotangents(self) -> "Recorded":
        if self.large is not None:
            return self.large
        with np.errstate(over="ignore"):
            parts = {
                part: _for_large_cotangents(x) if part.is_gradient else x for part, x in self.parts.items()
            }
        adapt_to_large_cotangents(parts)
        mode = self.mode._replace(has_large_cotangents=True)
        return Recorded(mode, self.given.with_large_cotangents(), parts, None)


def stored_key(part: Part, mode: Mode) -> Key:
    cotangent = " for a large negated cotangent" if mode.has_large_cotangents else ""
    return Key(part.name, f"{part.role}{cotangent} in {mode.stored_name} mode", kind=part.kind)


def trace_key(mode: Mode) -> str:
    """Return the key of a pass among the traces of a recording."""
    return f"large-cotangent {mode.stored_name}" if mode.has_large_cotangents else mode.stored_name


def _mode_from(name: str) -> Mode:
    forced_draws, _, plain_name = name.rpartition("-draw ")
    return Mode(plain_name == "train", forced_draws)


def _stored_parts(parts: Iterable[Part]) -> list[tuple[str, str]]:
    return [(part.role, part.name) for part in parts]


def stored_pass(
    given: PassInputs, parts: Iterable[Part], is_linear: bool | None, large_parts: Iterable[Part]
) -> Stored:
    """Return all of a pass but its results, which are the recording's entries."""
    return {
        "given": {
            "inputs": given.inputs,
            "mask": given.mask,
            "cotangents": given.cotangents,
            "draws": [draw.stored() for draw in given.draws],
            "left_out": given.left_out,
        },
        "parts": _stored_parts(parts),
        "is_linear": is_linear,
        "large_parts": _stored_parts(large_parts),
    }


def _parts_from(stored: Iterable[Any], mode: Mode, results: Results) -> Parts:
    parts = [Part(role, name) for role, name in stored]
    return {part: results[stored_key(part, mode)] for part in parts}


def reference_from(name: str, stored: Stored, results: Results, traces: dict[Any, Stored]) -> Recorded:
    """Return the pass that a recording has under this name."""
    mode = _mode_from(name)
    fields = stored["given"]
    given = PassInputs(
        inputs=fields["inputs"],
        mask=fields["mask"],
        cotangents=fields["cotangents"],
        draws=draws_from(fields["draws"]),
        left_out=fields["left_out"],
    )
    parts = _parts_from(stored["parts"], mode, results)
    reference = Recorded(mode, given, parts, traces.get(trace_key(mode)), stored.get("is_linear"))
    if reference.linear is False:
        mode = mode._replace(has_large_cotangents=True)
        parts = _parts_from(stored["large_parts"], mode, results)
        reference.large = Recorded(mode, given.with_large_cotangents(), parts, traces.get(trace_key(mode)))
    return reference
