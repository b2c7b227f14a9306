"""What can be compared without running the models: their weights, and their layers' settings."""

import math
from collections.abc import Iterator

import numpy as np

from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.models import JaxModel, Values
from jaxgrad.parity._findings import as_consequence, compare, with_hint
from jaxgrad.parity._judge import FLOOR
from jaxgrad.parity._measured import Key, Measured
from jaxgrad.parity._pairing import Pairing, Weights
from jaxgrad.parity._report import Finding


def wrong_weights(pairing: Pairing, weights: Weights, leaves: Values, flax: JaxModel) -> Iterator[Finding]:
    """`leaves` are `weights` in JAX's layout."""
    own, summed = flax.values(), pairing.summed()
    for link in pairing.links:
        ours = {path: on_host(own[path]) for path in link.paths}
        expected = link.read(leaves) if link.name in summed else weights[link.name]
        actual = link.read(ours)
        if expected.dtype != actual.dtype or not np.array_equal(expected, actual):
            finding = compare(
                Key(*pairing.owners[link.name]), Measured(np.asarray(expected)), Measured(np.asarray(actual))
            )
            if finding.status == "fault":
                yield with_hint(finding, "The models do not start from the same weights.")


def wrong_settings(pairing: Pairing, flax: JaxModel, *, random: bool) -> Iterator[Finding]:
    """The rates of dropout, or all other settings. The layers of a stack have one between them."""
    said = set()
    for name, layer in pairing.layers.items():
        twin = flax.objects.get(layer.twin)
        for setting in layer.adapter.settings(layer.module, twin) if twin is not None else ():
            theirs, ours = setting.in_torch, setting.in_jax
            if theirs is None or ours is None or setting.is_random != random:
                continue
            if isinstance(theirs, int | float) and isinstance(ours, int | float):
                if math.isclose(theirs, ours, rel_tol=FLOOR):
                    continue
                theirs, ours = f"{theirs:g}", f"{ours:g}"
            elif hasattr(theirs, "shape") or hasattr(ours, "shape") or theirs == ours:
                continue
            detail = f"It is {theirs} in torch, but {ours} in Flax. {setting.hint}".strip()
            finding = Finding(name or "the model", setting.name, "fault", detail=detail, question="form")
            yield as_consequence(finding) if (layer.twin, setting.name) in said else finding
            said.add((layer.twin, setting.name))


def with_advice(finding: Finding, pairing: Pairing, statistic: str) -> Finding:
    layer, tensor = pairing.owners[statistic]
    return with_hint(finding, pairing.layers[layer].adapter.advice(tensor) if layer in pairing.layers else "")
