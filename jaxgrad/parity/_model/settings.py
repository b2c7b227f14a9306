"""What can be compared without running the models: their weights, and their layers' settings."""

from collections.abc import Iterator

import numpy as np

from jaxgrad._bridge.adapters.base import LayerSetting
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.models import JaxModel, Values
from jaxgrad._bridge.pairing import Pairing, Weights
from jaxgrad.parity._judge.finding import Finding, as_consequence, compare, with_hint
from jaxgrad.parity._judge.measured import Key, Measured
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._judge.rules import is_same_setting


def wrong_weights(pairing: Pairing, weights: Weights, leaves: Values, flax: JaxModel) -> Iterator[Finding]:
    """`leaves` are `weights` in JAX's layout."""
    own = flax.values()
    summed = pairing.summed()
    for link in pairing.links:
        if all(
            leaves[path] is own[path] and own[path].dtype == weights[link.name].dtype for path in link.paths
        ):
            continue
        ours = {path: on_host(own[path]) for path in link.paths}
        expected = np.asarray(weights[link.name])
        if link.name in summed:
            expected = link.read({path: on_host(leaves[path]) for path in link.paths})
        actual = link.read(ours)
        if expected.dtype != actual.dtype or not np.array_equal(expected, actual):
            finding = compare(
                Key(*pairing.owners[link.name]), Measured(np.asarray(expected)), Measured(np.asarray(actual))
            )
            if finding.status == "fault":
                yield with_hint(
                    finding, _rounding(expected, actual) or "The models do not start from the same weights."
                )


def _rounding(theirs: np.ndarray, ours: np.ndarray) -> str:
    """Say so if one side's weights are the other's in half precision."""
    for dtype in ("bfloat16", "float16"):
        for side, rounded, other in (("torch's", theirs, ours), ("JAX's", ours, theirs)):
            if (
                is_float(other)
                and not np.iscomplexobj(other)
                and np.array_equal(other.astype(dtype), rounded)
            ):
                return f"{side} weights are the other side's, rounded to {dtype}."
    return ""


def _difference(setting: LayerSetting) -> str:
    """Return a sentence on the two values, or nothing if they agree or cannot be compared."""
    theirs = setting.in_torch
    ours = setting.in_jax
    if theirs is None or ours is None:
        return ""
    if isinstance(theirs, int | float) and isinstance(ours, int | float):
        if is_same_setting(theirs, ours):
            return ""
        theirs = f"{theirs:g}"
        ours = f"{ours:g}"
    elif hasattr(theirs, "shape") or hasattr(ours, "shape") or theirs == ours:
        return ""
    return f"It is {theirs} in torch, but {ours} in Flax. {setting.hint}".strip()


def wrong_settings(pairing: Pairing, flax: JaxModel, *, random: bool) -> Iterator[Finding]:
    """Compare the rates of dropout, or else all other settings. The layers of a stack share theirs."""
    said = set()
    for name, layer in pairing.layers.items():
        counterpart = flax.objects.get(layer.counterpart)
        if counterpart is None:
            continue
        for setting in layer.adapter.settings(layer.module, counterpart):
            if setting.is_random != random or not (detail := _difference(setting)):
                continue
            finding = Finding(name or "the model", setting.name, "fault", detail=detail, question="form")
            yield as_consequence(finding) if (layer.counterpart, setting.name) in said else finding
            said.add((layer.counterpart, setting.name))


def with_advice(finding: Finding, pairing: Pairing, statistic: str) -> Finding:
    layer, tensor = pairing.owners[statistic]
    if layer not in pairing.layers:
        return finding
    return with_hint(finding, pairing.layers[layer].adapter.advice(tensor))
