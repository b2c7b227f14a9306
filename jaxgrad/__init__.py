"""PyTorch's gradient tricks and optimizers in JAX, with the tools to check a port.

Training code that moves from PyTorch to JAX often gets other gradients and other optimizer steps, and nothing
raises an error. This package gives you torch's numbers in JAX, and finds where your own code does not.

- The ops, such as `jaxgrad.reverse_gradient` and `jaxgrad.quantize`, have a gradient rule of their own.
- `jaxgrad.optim` and `jaxgrad.schedules` have torch's optimizers and schedulers, for use with optax.
- `jaxgrad.lookahead` previews an optimizer's next step, and `jaxgrad.unroll` differentiates through many.
- `jaxgrad.nn` has Flax layers, functions and initializers that behave like torch's.
- `jaxgrad.port` moves weights, optimizers and checkpoints between the two frameworks.
- `jaxgrad.parity` runs a function, a model or a training loop in both, and names the line that differs.

Only the last two need torch. The package `torch_ref` has the ops and the lookaheads for PyTorch.
"""

import importlib as _importlib
import typing as _typing

from jaxgrad import optim, schedules
from jaxgrad._lookahead import calc_delta_theta, lookahead
from jaxgrad._unroll import unroll
from jaxgrad.ops import (
    binarize,
    clip,
    clip_gradient,
    clip_gradient_norm,
    fake_quantize,
    hard_softmax,
    lower_bound,
    map_gradient,
    multi_tensor_scale,
    quantize,
    residual_add,
    residual_split,
    reverse_gradient,
    round_to_dtype,
    safe_norm,
    safe_sqrt,
    sanitize_gradient,
    scale_bwd,
    scale_fwd,
    scaled_gradient,
    scaled_gradient_ext,
    signum,
    soft_round,
    soft_round_inverse,
    spike,
    stochastic_round,
    straight_through,
    upper_bound,
)
from jaxgrad.ops._custom import gradient_op

__version__ = "0.3.0"

__all__ = [
    "binarize",
    "calc_delta_theta",
    "clip",
    "clip_gradient",
    "clip_gradient_norm",
    "fake_quantize",
    "gradient_op",
    "hard_softmax",
    "lookahead",
    "lower_bound",
    "map_gradient",
    "multi_tensor_scale",
    "optim",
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
    "schedules",
    "signum",
    "soft_round",
    "soft_round_inverse",
    "spike",
    "stochastic_round",
    "straight_through",
    "unroll",
    "upper_bound",
]

if _typing.TYPE_CHECKING:
    from jaxgrad import nn as nn
    from jaxgrad import parity as parity
    from jaxgrad import port as port
else:

    def __getattr__(name: str) -> object:
        # These need flax, which is slow to import, so they load on first use.
        if name in ("nn", "parity", "port"):
            return _importlib.import_module(f"jaxgrad.{name}")
        raise AttributeError(f"module 'jaxgrad' has no attribute {name!r}")
