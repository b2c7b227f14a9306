"""What can be compared without running the models: their weights, and their layers' settings."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from jaxgrad._bridge.adapters.base import LayerSetting
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.links import Link
from jaxgrad._bridge.models import JaxModel, Values
from jaxgrad._bridge.pairing import Pairing, Weights
from jaxgrad.parity import _blame
from jaxgrad.parity._judge.finding import Finding, finding_on, with_advice, with_hint
from jaxgrad.parity._judge.keys import WHOLE_MODEL, Key, Kind
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import is_float, wide
from jaxgrad.parity._judge.rules import is_same_setting
from jaxgrad.parity._judge.tolerances import FLOOR, Explaining
from jaxgrad.parity._judge.wording import compare, factor_between

_MOST_CALLS = 4  # One pass may call a norm layer several times, as a siamese network does.


def wrong_weights(pairing: Pairing, weights: Weights, leaves: Values, flax: JaxModel) -> dict[str, Finding]:
    """Return the faults by torch's names. `leaves` are `weights` in JAX's layout."""
    own = flax.values()
    summed = pairing.summed()
    faults = {}
    for link in pairing.links:
        dtype = weights[link.name].dtype
        # `Pairing.leaf_like` has handed back the model's own leaf wherever that has torch's values.
        if all(leaves[path] is own[path] and own[path].dtype == dtype for path in link.paths):
            continue
        # Where JAX has one leaf for the sum of two tensors, only that sum can be compared.
        expected = _read(link, leaves) if link.name in summed else np.asarray(weights[link.name])
        actual = _read(link, own)
        if expected.dtype == actual.dtype and np.array_equal(expected, actual):
            continue
        layer, tensor = pairing.owners[link.name]
        finding = compare(Key(layer, tensor, kind=Kind.WEIGHT), Measured(expected), Measured(actual))
        if finding.status == "fault":
            finding = with_hint(finding, _why_other_weights(expected, actual))
            faults[link.name] = with_advice(finding, "Copy torch's weights with `mapping.copy_weights()`.")
    return faults


def _read(link: Link, leaves: Values) -> np.ndarray:
    return np.asarray(link.read({path: on_host(leaves[path]) for path in link.paths}))


def _is_rounded_from(x: np.ndarray, original: np.ndarray, dtype: str) -> bool:
    return is_float(original) and not np.iscomplexobj(original) and np.array_equal(original.astype(dtype), x)


def _why_other_weights(in_torch: np.ndarray, in_jax: np.ndarray) -> str:
    for dtype in ("bfloat16", "float16"):
        if _is_rounded_from(in_torch, in_jax, dtype):
            return f"torch's weights are the other side's, rounded to {dtype}."
        if _is_rounded_from(in_jax, in_torch, dtype):
            return f"JAX's weights are the other side's, rounded to {dtype}."
    return "The models do not start from the same weights."


def _difference(setting: LayerSetting) -> str:
    """Return a sentence on the two values, or nothing if they agree or cannot be compared."""
    in_torch = setting.in_torch
    in_jax = setting.in_jax
    if in_torch is None or in_jax is None:
        return ""
    if isinstance(in_torch, int | float) and isinstance(in_jax, int | float):
        if is_same_setting(in_torch, in_jax):
            return ""
        in_torch = f"{in_torch:g}"
        in_jax = f"{in_jax:g}"
    elif hasattr(in_torch, "shape") or hasattr(in_jax, "shape") or in_torch == in_jax:
        return ""
    return f"It is {in_torch} in torch, but {in_jax} in Flax. {setting.hint}".strip()


def wrong_settings(pairing: Pairing, flax: JaxModel, *, random: bool) -> list[Finding]:
    """Compare the rates of dropout, or else all other settings."""
    faults: list[tuple[Hashable, Finding]] = []
    for name, layer in pairing.layers.items():
        counterpart = flax.objects.get(layer.counterpart)
        if counterpart is None:
            continue
        for setting in layer.adapter.settings(layer.module, counterpart):
            if setting.is_random == random and (detail := _difference(setting)):
                key = Key(name or WHOLE_MODEL, setting.name, kind=Kind.SETTING)
                source = layer.counterpart, setting.name  # The layers of a stack share theirs.
                fault = finding_on(key, "fault", "form", detail)
                fault = with_advice(fault, f"Give the port's layer torch's {setting.name}.")
                if setting.name == "eps" and hasattr(counterpart, "epsilon"):
                    fault = dataclasses.replace(fault, fix=f"epsilon={setting.in_torch}")
                faults.append((source, fault))
    return _blame.each_source_once(faults)


def is_biased_variance(
    before: np.ndarray, in_torch: np.ndarray, in_jax: np.ndarray, momentum: object
) -> bool:
    """Return whether JAX's running variance becomes torch's once the batch's is multiplied by n / (n - 1)."""
    if not isinstance(momentum, float) or in_torch.shape != in_jax.shape:
        return False
    for calls in range(1, _MOST_CALLS + 1):
        kept = (1 - momentum) ** calls * wide(before)
        from_torchs_batch = wide(in_torch) - kept
        from_jaxs_batch = wide(in_jax) - kept
        factor = factor_between(from_jaxs_batch, from_torchs_batch)
        if not 1 < factor < 2 + FLOOR:
            continue
        count = max(round(factor / (factor - 1)), 2)
        left = np.linalg.norm(from_jaxs_batch * count / (count - 1) - from_torchs_batch)
        if left < Explaining.UNEXPLAINED * np.linalg.norm(from_jaxs_batch - from_torchs_batch):
            return True
    return False


def tested_advice_on(
    pairing: Pairing, statistic: str, before: np.ndarray, in_torch: np.ndarray, in_jax: np.ndarray
) -> str:
    """Return `advice_on` a running statistic, if following it gives torch's. `before` is its old value."""
    advice = advice_on(pairing, statistic)
    if not advice:
        return ""
    layer, _ = pairing.owners[statistic]
    momentum = getattr(pairing.layers[layer].module, "momentum", None)
    return advice if is_biased_variance(before, in_torch, in_jax, momentum) else ""


def advice_on(pairing: Pairing, statistic: str) -> str:
    """Return what its layer's adapter says about a running statistic that differs, if anything."""
    layer, tensor = pairing.owners[statistic]
    if layer not in pairing.layers:
        return ""
    return pairing.layers[layer].adapter.advice(tensor)
