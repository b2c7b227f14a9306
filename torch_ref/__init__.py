"""The PyTorch version of jaxgrad's ops, layers and lookaheads. It shares no code with jaxgrad."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "torch_ref needs PyTorch: install jaxgrad with its [torch] extra, or run `pip install torch`",
        name="torch",
    ) from error

from torch_ref import nn
from torch_ref._lookahead import adagrad_step, adam_step, calc_delta_theta, rmsprop_step, rprop_step, sgd_step
from torch_ref._unroll import unroll
from torch_ref.ops import (
    binarize,
    clip,
    clip_gradient,
    clip_gradient_norm,
    fake_quantize,
    hard_softmax,
    lower_bound,
    map_gradient,
    multi_tensor_scale,
    multi_tensor_scale_into,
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
from torch_ref.ops._custom import gradient_op

__all__ = [
    "adagrad_step",
    "adam_step",
    "binarize",
    "calc_delta_theta",
    "clip",
    "clip_gradient",
    "clip_gradient_norm",
    "fake_quantize",
    "gradient_op",
    "hard_softmax",
    "lower_bound",
    "map_gradient",
    "multi_tensor_scale",
    "multi_tensor_scale_into",
    "nn",
    "quantize",
    "residual_add",
    "residual_split",
    "reverse_gradient",
    "rmsprop_step",
    "round_to_dtype",
    "rprop_step",
    "safe_norm",
    "safe_sqrt",
    "sanitize_gradient",
    "scale_bwd",
    "scale_fwd",
    "scaled_gradient",
    "scaled_gradient_ext",
    "sgd_step",
    "signum",
    "soft_round",
    "soft_round_inverse",
    "spike",
    "stochastic_round",
    "straight_through",
    "unroll",
    "upper_bound",
]
