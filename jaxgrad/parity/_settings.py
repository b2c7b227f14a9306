"""Settings that differ between a torch layer and its Flax counterpart, and weights that do."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import linen, nnx

from jaxgrad._bridge.adapters import owner
from jaxgrad._bridge.links import Link
from jaxgrad._bridge.tensors import named_tensors, to_numpy
from jaxgrad.parity._arrays import is_conv
from jaxgrad.parity._compare import compare
from jaxgrad.parity._noise import allowance
from jaxgrad.parity._report import Finding
from jaxgrad.parity._torch_run import dropout_rate
from jaxgrad.port import Mapping


def _first(layer: Any, *names: str) -> Any:
    return next((getattr(layer, name) for name in names if hasattr(layer, name)), None)


def wrong_settings(name: str, layer: Any, twin: Any) -> Iterator[Finding]:
    """Those that always change the result, however faintly."""
    pairs = {
        "eps": (_first(layer, "eps", "variance_epsilon"), _first(twin, "epsilon", "eps"), ""),
        "dropout rate": (dropout_rate(layer), _first(twin, "rate", "dropout_rate"), ""),
    }
    if getattr(layer, "track_running_stats", False) and isinstance(twin, nnx.BatchNorm | linen.BatchNorm):
        hint = " That is 1 minus Flax's momentum, which is the weight of the old value."
        pairs["momentum"] = (layer.momentum, 1 - twin.momentum, hint)
    elif getattr(layer, "track_running_stats", False):
        pairs["momentum"] = (layer.momentum, _first(twin, "momentum"), "")
    for setting, (theirs, ours, hint) in pairs.items():
        if (
            isinstance(theirs, int | float)
            and isinstance(ours, int | float)
            and not math.isclose(theirs, ours, rel_tol=1e-6)
        ):
            yield Finding(
                name, setting, "fault", detail=f"It is {theirs:g} in torch, but {ours:g} in Flax.{hint}"
            )


def suspect_settings(layer: Any, twin: Any) -> str:
    """For a layer whose output is wrong: settings that may be why. SAME padding, for one, is often right."""
    if not is_conv(layer):
        return ""
    found = []
    for theirs, ours in {"padding": "padding", "stride": "strides", "dilation": "kernel_dilation"}.items():
        a: Any = getattr(layer, theirs)
        b: Any = getattr(twin, ours, None) or (0 if theirs == "padding" else 1)
        if isinstance(a, str) or isinstance(b, str):
            same = str(a).upper() == str(b).upper() or (b == "VALID" and not any(a))
        else:
            per_axis = [b] * len(a) if isinstance(b, int) else b
            same = all(np.all(np.equal(x, y)) for x, y in zip(a, per_axis, strict=False))
        if not same:
            found.append(f" Its {theirs} is {a!r} in torch and {b!r} in Flax.")
    if layer.padding_mode != "zeros":
        found.append(f" torch pads with {layer.padding_mode!r}.")
    return "".join(found)


def with_hint(finding: Finding, hint: str) -> Finding:
    return (
        dataclasses.replace(finding, detail=finding.detail + hint) if finding.status == "fault" else finding
    )


def in_torch_layout(link: Link, values: Any) -> np.ndarray:
    return link.to_torch([np.asarray(values[path]) for path in link.paths])


def layer_and_tensor(mapping: Mapping, link: Link) -> tuple[str, str]:
    """A bare parameter of the model stands for itself."""
    layer, rest = owner(mapping.torch_model, link.name)
    return layer or rest, rest


def statistic_hint(link: Link) -> str:
    hint = " Flax's BatchNorm keeps a biased variance, and jaxgrad.nn.BatchNorm torch's unbiased one."
    return hint if link.name.endswith("running_var") else ""


def wrong_weights(mapping: Mapping) -> Iterator[Finding]:
    tensors, values = named_tensors(mapping.torch_model), mapping.flax.values()
    for link in mapping.links:
        expected = to_numpy(tensors[link.name])
        finding = compare(
            *layer_and_tensor(mapping, link), expected, in_torch_layout(link, values), allowance(expected)
        )
        if finding.status == "fault":
            yield with_hint(finding, " The models do not start from the same weights.")
