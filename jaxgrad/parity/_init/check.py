"""`check_init`: compare two fresh models, tensor by tensor."""

from __future__ import annotations

import dataclasses
import math

import jax
import numpy as np

from jaxgrad._bridge.adapters import owner
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.links import Link
from jaxgrad._bridge.mapping import Mapping, pairing_of
from jaxgrad._bridge.tensors import named_tensors
from jaxgrad.parity._init.describing import Fans, distribution, initializer_for
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.findings import compare
from jaxgrad.parity._judge.measured import Key, Measured
from jaxgrad.parity._judge.numbers import epsilon, is_float
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.rules import judge
from jaxgrad.parity._judge.samples import (
    critical_score,
    is_constant,
    is_patterned,
    is_too_small,
    orthogonal_gain,
    score,
)
from jaxgrad.parity._judge.tolerances import RESOLUTION, Sampling
from jaxgrad.parity._memory import Sizes
from jaxgrad.parity._model.check import torch_weights
from jaxgrad.parity._pipeline import running
from jaxgrad.parity._process import exclusive

_WHAT = "initial values"


def _fans(mapping: Mapping, link: Link) -> Fans | None:
    layer_name, tensor = owner(mapping.torch_model, link.name)
    layer = mapping.torch_model.get_submodule(layer_name)
    shape = tuple(getattr(getattr(layer, "weight", None), "shape", ()))
    if len(shape) < 2 or 0 in shape or hasattr(layer, "num_embeddings"):
        return None
    window = math.prod(shape[2:])
    (piece, *others) = link.pieces
    is_whole_leaf = not others and piece.into is None
    is_plain = link.layout.name in ("transpose", "conv") and not getattr(layer, "transposed", False)
    return Fans(shape[1] * window, shape[0] * window, tensor == "weight" and is_whole_leaf and is_plain)


def _in_one_dtype(theirs: np.ndarray, ours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coarser one's, so that rounding makes no difference. Complex numbers become pairs of real ones."""
    if np.iscomplexobj(theirs) or np.iscomplexobj(ours):
        theirs, ours = (np.stack([x.real, x.imag], -1) for x in (theirs, ours))
    dtype = max((x.dtype for x in (theirs, ours) if is_float(x)), key=epsilon, default=np.dtype(float))
    return theirs.astype(dtype), ours.astype(dtype)


def _constant_part(x: np.ndarray) -> np.ndarray:
    """Return where a tensor is constant, as an embedding's row for padding is."""
    is_fixed = is_constant(x)
    if x.ndim > 1 and x[0].size > 1:
        is_fixed = is_fixed | is_constant(x.reshape(len(x), -1), 1).reshape(-1, *[1] * (x.ndim - 1))
    return np.broadcast_to(is_fixed, x.shape)


def _is_as_orthogonal(theirs: np.ndarray, ours: np.ndarray) -> bool:
    """Return whether neither is orthogonal, or both are with one gain. Single elements cannot show that."""
    their_gain, our_gain = orthogonal_gain(theirs), orthogonal_gain(ours)
    if their_gain is None or our_gain is None:
        return their_gain is our_gain
    return math.isclose(their_gain, our_gain, rel_tol=RESOLUTION)


@dataclasses.dataclass
class _Comparison:
    """`critical` is the score above which two samples differ."""

    mapping: Mapping
    critical: float
    too_small: list[str] = dataclasses.field(default_factory=list)
    copied: list[bool] = dataclasses.field(default_factory=list)
    """For each parameter that looks random, whether both sides have the very same numbers."""

    def _fault(self, link: Link, theirs: np.ndarray, ours: np.ndarray) -> Finding:
        detail = f"They are {distribution(theirs)} in torch, but {distribution(ours)} in JAX."
        if initializer := initializer_for(theirs, _fans(self.mapping, link)):
            detail += f" torch's values fit {initializer}."
        return Finding(link.name, _WHAT, "fault", detail=detail)

    def finding(self, link: Link, theirs: np.ndarray, ours: np.ndarray, is_parameter: bool) -> Finding:
        if not theirs.size:
            return Finding(link.name, _WHAT, "empty")
        is_exact = not is_float(theirs)
        theirs, ours = _in_one_dtype(theirs, ours)
        as_constants = compare(Key(link.name, _WHAT), Measured(theirs), Measured(ours))
        is_fixed = _constant_part(theirs) | _constant_part(ours)
        is_table = is_patterned(theirs, self.critical)
        is_small = is_too_small(int(np.sum(~is_fixed)), self.critical)
        if is_parameter and not (is_small or is_table) and len(np.unique(theirs)) > Sampling.REPEATS:
            self.copied.append(as_constants.status == "ok")
        if as_constants.status == "ok" or is_exact:
            return as_constants
        if is_fixed.all() or not _is_as_orthogonal(theirs, ours):
            return self._fault(link, theirs, ours)
        distinctness = score(theirs[~is_fixed], ours[~is_fixed])
        if distinctness > self.critical:
            return self._fault(link, theirs[~is_fixed], ours[~is_fixed])
        if is_fixed.any() and judge(Measured(theirs[is_fixed]), Measured(ours[is_fixed])).status == "fault":
            row = int(np.argwhere(is_fixed & (theirs != ours))[0, 0])
            detail = (
                f"Row {row} is {distribution(theirs[row])} in torch, but {distribution(ours[row])} in JAX."
            )
            return Finding(link.name, _WHAT, "fault", detail=detail)
        if is_table or is_patterned(ours, self.critical):
            detail = (
                f"They look computed and not drawn, and they differ: {as_constants.detail} If both sides "
                "compute them, that is a fault."
            )
            return Finding(link.name, _WHAT, "noise", detail=detail)
        if is_small:
            self.too_small.append(link.name)
            return Finding(link.name, _WHAT, "empty")
        return Finding(link.name, _WHAT, "ok", distinctness, self.critical)


@exclusive
def check_init(mapping: Mapping) -> Report:
    """Compare how two fresh models have drawn their weights. A port that trains from scratch needs this.

    Constants have to be equal, and random tensors have to come from the same distribution. Two right models
    pass at least 999 times in 1,000, however many tensors they have. A failure gives both distributions and,
    if it knows one, an initializer that fits torch's. Tensors that are too small to tell are listed in
    `unchecked`.

    Args:
        mapping: From `port.match` on two models that were just built. Do not copy the weights first.

    Examples:
        >>> mapping = port.match(torch.nn.Linear(64, 64), nnx.Linear(64, 64, rngs=nnx.Rngs(0)))
        >>> [failure.detail.split()[-1] for failure in parity.check_init(mapping).failures]
        ['jaxgrad.nn.init.default_kernel().', 'jaxgrad.nn.init.default_bias(64).']
    """
    pairing = pairing_of(mapping)
    tensors = named_tensors(mapping.torch_model)
    values = mapping.flax.values()
    for link in pairing.links:
        if tensors[link.name].is_meta or any(isinstance(values[p], jax.ShapeDtypeStruct) for p in link.paths):
            raise ValueError(f"{link.name} is abstract on one side: check_init needs two models with values")
    weights = torch_weights(mapping)
    sums = {name: x.astype(weights[name].dtype) for name, x in pairing.as_sums(weights, values).items()}
    comparison = _Comparison(mapping, critical_score(Sampling.FALSE_ALARMS, len(pairing.links)))
    report = Report("initial values in JAX against torch")
    # Both sides' copies of one tensor are in float64 at a time, with the temporaries of the test.
    with running("check_init", 10 * Sizes.of(weights.values()).largest) as show:
        for link in pairing.links:
            show(link.name)
            ours = np.asarray(link.read({path: on_host(values[path]) for path in link.paths}))
            theirs = sums.get(link.name, weights[link.name])
            report.findings.append(comparison.finding(link, theirs, ours, link.name in pairing.parameters))
    if comparison.copied and all(comparison.copied):
        detail = (
            "Both models have the very same numbers, so these were copied. Check two models that were "
            "just built."
        )
        report.findings.append(Finding("the model", _WHAT, "noise", detail=detail))
    elif comparison.too_small and all(finding.status == "empty" for finding in report.findings):
        detail = "All its tensors are too small to tell. Build both models wider for this check."
        report.findings.append(Finding("the model", _WHAT, "noise", detail=detail))
    report.unchecked += [
        f"{name}, which is too small to tell its distribution" for name in comparison.too_small
    ]
    report.unchecked += [f"{name}, which the mapping ignores" for name in pairing.ignored]
    return report
