"""Ops with a gradient of their own. All are also exported from `jaxgrad`."""

from jaxgrad.ops._bounds import clip, lower_bound, upper_bound
from jaxgrad.ops._cotangent import clip_gradient, clip_gradient_norm, map_gradient, sanitize_gradient
from jaxgrad.ops._fake_quantize import fake_quantize
from jaxgrad.ops._residual import residual_add, residual_split
from jaxgrad.ops._rounding import quantize, round_to_dtype, stochastic_round
from jaxgrad.ops._safe import safe_norm, safe_sqrt
from jaxgrad.ops._scale import (
    multi_tensor_scale,
    reverse_gradient,
    scale_bwd,
    scale_fwd,
    scaled_gradient,
    scaled_gradient_ext,
)
from jaxgrad.ops._soft_round import soft_round, soft_round_inverse
from jaxgrad.ops._straight_through import binarize, hard_softmax, signum, spike, straight_through

__all__ = [
    "binarize",
    "clip",
    "clip_gradient",
    "clip_gradient_norm",
    "fake_quantize",
    "hard_softmax",
    "lower_bound",
    "map_gradient",
    "multi_tensor_scale",
    "quantize",
    "residual_add",
    "residual_split",
    "reverse_gradient",
    "round_to_dtype",
    "safe_norm",
    "safe_sqrt",
    "sanitize_gradient",
    "scale_bwd",
    "scale_fwd",
    "scaled_gradient",
    "scaled_gradient_ext",
    "signum",
    "soft_round",
    "soft_round_inverse",
    "spike",
    "stochastic_round",
    "straight_through",
    "upper_bound",
]
