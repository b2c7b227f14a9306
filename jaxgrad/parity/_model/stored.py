"""A model's recording and a pairing, field by field. They are a stored format: see docs/formats.md."""

import os
import types
from collections.abc import Iterable
from typing import Any

from jaxgrad._bridge import adapters, layouts
from jaxgrad._bridge.adapters.base import Adapter, Axes
from jaxgrad._bridge.links import Link, Piece, Rows
from jaxgrad._bridge.pairing import Layer, Pairing
from jaxgrad.parity._draws.draw import draws_from
from jaxgrad.parity._judge.measured import Key, Results
from jaxgrad.parity._model.passes import Part, Pass, Recorded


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
