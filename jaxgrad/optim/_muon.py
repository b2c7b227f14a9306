"""Muon: momentum, orthogonalised by Newton-Schulz iterations (Jordan et al. 2024)."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import ANY_NUMBER, FINITE, Interval, check_choice, check_count
from jaxgrad._matrix_axes import MatrixAxes, check_axes, numbered
from jaxgrad._numerics import guarded_sqrt, narrow, sharded_like
from jaxgrad._params import Params, PyTree
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import PerLeaf, Setting, checked, checked_all, cycled, unpack
from jaxgrad.optim._kernels import flax_kernels, possible_haiku_kernels
from jaxgrad.optim._rule import Leaf, Number, Rule, Slot, Slots

# The square of the factor on the rate, from the rows and columns of torch's weight.
_ADJUSTMENTS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: max(1, rows / columns),
    "original": lambda rows, columns: max(1, rows / columns),
    "match_rms_adamw": lambda rows, columns: 0.04 * max(rows, columns),
    "spectral_unclamped": lambda rows, columns: rows / columns,
}


_TRANSPOSED = -1


class _Hyper(NamedTuple):
    lr: Number
    momentum: Number
    a: Number
    b: Number
    c: Number
    eps: Number
    arrangement: Number
    """Which of the `matrix_axes` this parameter has. It is always a Python number."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Arrangements(PerLeaf):
    """The input and output axes of each parameter, as a number, since a hyperparameter has to be one."""

    given: list[MatrixAxes | None]
    """The different entries of `matrix_axes`. The tree has positions in this list."""
    transposed: bool | None

    def entries(self, params: Params) -> list[Setting]:
        numbers: list[Any] = super().entries(params)
        kernels = set(flax_kernels(params))
        for i, number in enumerate(numbers):
            is_transposed = i in kernels if self.transposed is None else self.transposed
            if self.given[number] is None and is_transposed:
                numbers[i] = _TRANSPOSED
        return numbers

    def axes(self, number: int) -> MatrixAxes:
        if number == _TRANSPOSED:
            return (0,), (1,)
        return self.given[number] or ((1,), (0,))


def _on_matrices(fn: Callable[[Array], Array], x: Array, axes: MatrixAxes) -> Array:
    """`fn` of each (outputs, inputs) matrix in `x`."""
    inputs, outputs = ([axis % x.ndim for axis in side] for side in axes)
    order = [*(axis for axis in range(x.ndim) if axis not in inputs + outputs), *outputs, *inputs]
    moved = sharded_like(x, jnp.zeros(x.shape)).transpose(order)  # The products contract over both axes.
    rows, columns = (math.prod(x.shape[axis] for axis in side) for side in (outputs, inputs))
    matrices = moved.reshape(-1, rows, columns)
    result = fn(matrices[0])[None] if len(matrices) == 1 else jax.vmap(fn)(matrices)
    return sharded_like(result.reshape(moved.shape).transpose(np.argsort(order)), x)


def _orthogonalise(h: _Hyper, matrix: Array, steps: Any) -> Array:
    """In bfloat16 with float32 sums, rounded at the same points as torch's `addmm`."""

    def product(x: Array, y: Array) -> Array:
        return jnp.matmul(x.astype(jnp.bfloat16), y.astype(jnp.bfloat16), preferred_element_type=jnp.float32)

    def rounded(x: Array) -> Array:
        return narrow(x.astype(jnp.float32), jnp.bfloat16)

    def iterate(_: Any, x: Array) -> Array:
        gram = rounded(product(x, x.T))
        change = product(rounded(h.b * gram + h.c * product(gram, gram)), x)
        return rounded(h.a * x.astype(jnp.float32) + change).astype(jnp.bfloat16)

    tall = matrix.shape[0] > matrix.shape[1]
    x = rounded(matrix.T if tall else matrix)
    x = rounded(x / rounded(jnp.maximum(guarded_sqrt(jnp.sum(x * x)), h.eps)))
    x = jax.lax.fori_loop(0, steps, iterate, x.astype(jnp.bfloat16))
    return (x.T if tall else x).astype(matrix.dtype)


def muon(
    lr: Setting = 1e-3,
    weight_decay: Setting = 0.1,
    momentum: Setting = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Setting, Setting, Setting] = (3.4445, -4.775, 2.0315),
    eps: Setting = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
    *,
    transposed: bool | None = None,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
    matrix_axes: PyTree = None,
    axis_name: Any = None,
    shard_axis: PyTree = 0,
) -> Optimizer:
    """`torch.optim.Muon`, for matrices and for stacks of them.

    ```
    b = momentum * b + (1 - momentum) * g
    o = newton_schulz(momentum * b + (1 - momentum) * g if nesterov else b)
    p = (1 - lr * weight_decay) * p - lr * sqrt(max(1, rows / columns)) * o
    ```

    With `adjust_lr_fn="match_rms_adamw"` the factor on the rate is `0.2 * sqrt(max(rows, columns))`, and with
    `"spectral_unclamped"` it is `sqrt(rows / columns)`. The rows are the outputs, as in torch's weights.

    Args:
        lr: The learning rate.
        weight_decay: Each step shrinks the parameter by this times the rate.
        momentum: The decay of the momentum buffer.
        nesterov: Look one step of momentum ahead.
        ns_coefficients: The three coefficients of the Newton-Schulz iteration.
        eps: The least norm that the matrix is divided by before that iteration.
        ns_steps: The number of its iterations.
        adjust_lr_fn: How the rate follows the matrix's shape. None is "original".
        transposed: True if the parameters are (in, out), as Flax's kernels are, and False if they are (out,
            in). With None, the leaves that Flax calls `kernel`, `lora_a` and `lora_b` are (in, out), and the
            others are (out, in). A leaf that may be Haiku's `w` is refused if its layout changes the step.
        foreach: Has no effect on this rule.
        state_dtype: The precision of the state. The default is each parameter's own.
        matrix_axes: `(input axes, output axes)`, or a prefix of the parameters with such a pair for each. The
            other axes are a stack. `(-2, -1)` is for Flax's stacked layers or experts, and `(0, (1, 2))` for
            a kernel with heads. None is for a 2-D parameter, as `transposed` says.
        axis_name: Inside `shard_map`, the mesh axis that the parameters are shards along: see `from_rule`.
        shard_axis: Their own axis that is split.

    Returns:
        An optax transformation. Its `init` refuses a parameter that is no matrix and has no `matrix_axes`.
            Its state has a `momentum_buffer` for each parameter, which `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.muon(0.1, weight_decay=0), jnp.eye(2)
        >>> update, _ = tx.update(100 * p, tx.init(p))
        >>> round(float(update[0, 0]), 1)
        -0.1
    """
    check_choice("adjust_lr_fn", adjust_lr_fn, _ADJUSTMENTS)
    adjustment = _ADJUSTMENTS[adjust_lr_fn]
    Interval(0, 100).check("ns_steps", ns_steps)
    if not isinstance(ns_steps, Array):
        check_count("ns_steps", ns_steps, 0)
    hyper = checked_all(lr=lr, weight_decay=weight_decay, momentum=cycled(lr, momentum), eps=eps)
    for i, value in enumerate(unpack("ns_coefficients", ns_coefficients, 3)):
        hyper["abc"[i]] = checked(f"ns_coefficients[{i}]", value, FINITE)

    arrangements, numbers = numbered(matrix_axes)
    hyper["arrangement"] = _Arrangements("matrix_axes", numbers, ANY_NUMBER, arrangements, transposed)

    def step(h: _Hyper, leaf: Leaf) -> tuple[Array, Slots]:
        buffer = leaf.lerp("momentum_buffer", leaf.grad, 1 - h.momentum)
        direction = leaf.grad + h.momentum * (buffer - leaf.grad) if nesterov else buffer

        def scaled(matrix: Array) -> Array:
            return math.sqrt(adjustment(*matrix.shape)) * _orthogonalise(h, matrix, ns_steps)

        axes = hyper["arrangement"].axes(int(h.arrangement))
        return -h.lr * _on_matrices(scaled, direction, axes), {"momentum_buffer": buffer}

    rule = Rule(
        "muon",
        _Hyper,
        step,
        {"momentum_buffer": Slot()},
        decay="decoupled",
        elementwise=False,
        whole=("a", "b", "c", "eps"),
        complex=False,
        torch_step=None,
    )
    inner = from_rule(
        rule,
        maximize=False,
        foreach=foreach,
        state_dtype=state_dtype,
        axis_name=axis_name,
        shard_axis=shard_axis,
        **hyper,
    )

    def init(params: PyTree) -> Any:
        flat = Params(params)
        in_doubt = possible_haiku_kernels(flat) if transposed is None else []
        for i, number in enumerate(flat.line_up("matrix_axes", numbers, prefix=True)):
            shape = flat.leaves[i].shape
            if axes := arrangements[number]:
                check_axes(axes, shape, flat.where(i))
            elif len(shape) != 2:
                raise ValueError(
                    f"muon takes only 2-D parameters, but {flat.where(i)} has shape {shape}: name its "
                    "axes in matrix_axes= if it is a stack of matrices or has heads, or give it to another "
                    "optimizer with optax.partition"
                )
            elif i in in_doubt and flat.leaves[i].size and adjustment(*shape) != adjustment(*shape[::-1]):
                raise ValueError(
                    f"muon's rate depends on which axis of {flat.where(i)} has the outputs. Pass "
                    "transposed=True if the matrices are (in, out), as Haiku's kernels are, or "
                    "transposed=False if they are (out, in), as torch's weights are"
                )
        return inner.init(params)

    optimizer = Optimizer(init, inner.update)
    optimizer.rule = rule
    return optimizer
