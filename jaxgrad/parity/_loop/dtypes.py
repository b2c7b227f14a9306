"""Weights that train in another dtype than torch's.

Near 1, two neighbouring numbers of bfloat16 are 0.8% apart, so a smaller update is rounded away. If torch
trains such weights and the port keeps them in float32, both have the same formula and the port is the more
precise. Yet most weights stand still on one side and learn on the other.
"""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._judge.finding import Finding, finding_on
from jaxgrad.parity._judge.keys import Key, Kind
from jaxgrad.parity._judge.numbers import epsilon
from jaxgrad.parity._judge.report import listed
from jaxgrad.parity._judge.tolerances import RESOLUTION

Change = tuple[np.ndarray, np.ndarray]
"""A weight before a step, and after it."""


class LostUpdates(NamedTuple):
    """Of one parameter's `size` elements, `lost` have moved only because one side has more digits."""

    torch_dtype: str
    jax_dtype: str
    lost: int
    size: int


def lost_updates(in_torch: Change, in_jax: Change) -> LostUpdates:
    """Count the elements that the finer side has moved, and that rounding to the other's dtype puts back."""
    coarser, finer = sorted((in_torch, in_jax), key=lambda change: -epsilon(change[0].dtype))
    before, after = map(np.asarray, finer)
    dtype = coarser[0].dtype
    is_lost = (after != before) & (after.astype(dtype) == before.astype(dtype))
    is_lost &= np.asarray(coarser[0]) == np.asarray(coarser[1])
    return LostUpdates(in_torch[0].dtype.name, in_jax[0].dtype.name, int(is_lost.sum()), before.size)


def other_dtypes(by_parameter: Mapping[str, LostUpdates], step: int) -> list[Finding]:
    """Return a fault for each pair of dtypes that changes which weights move."""
    pairs = collections.defaultdict(list)
    for name, updates in by_parameter.items():
        pairs[updates.torch_dtype, updates.jax_dtype].append(name)
    findings = []
    for (torch_dtype, jax_dtype), names in pairs.items():
        share = sum(by_parameter[x].lost for x in names) / (sum(by_parameter[x].size for x in names) or 1)
        if share <= RESOLUTION:
            continue
        coarser = max(torch_dtype, jax_dtype, key=epsilon)
        detail = (
            f"Keep the weights in one dtype on both sides, as with Flax's `param_dtype`. torch trains "
            f"{listed(names)} in {torch_dtype}, and JAX in {jax_dtype}. Rounding to {coarser} loses the "
            f"update of {share:.0%} of their elements, which move on the other side."
        )
        findings.append(finding_on(Key(names[0], "its dtype", step, Kind.SETTING), "fault", "form", detail))
    return findings
