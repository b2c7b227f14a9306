"""torch's LSTM and GRU, with torch's parameters, so that every optimizer takes torch's steps."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxgrad._checks import FRACTION, check_count
from jaxgrad.nn._sharding import gathered

Carry = tuple[Array, ...]


class _Recurrent(nnx.Module):
    gates: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        for name, size in {
            "input_size": input_size,
            "hidden_size": hidden_size,
            "num_layers": num_layers,
        }.items():
            check_count(name, size)
        check_count("proj_size", proj_size, 0)
        FRACTION.check("dropout", dropout)
        if proj_size and (proj_size >= hidden_size or not isinstance(self, LSTM)):
            raise ValueError(f"proj_size is for an LSTM, and must be below hidden_size, got {proj_size}")
        self.input_size, self.hidden_size, self.num_layers, self.bias = (
            input_size,
            hidden_size,
            num_layers,
            bias,
        )
        self.batch_first, self.bidirectional, self.proj_size, self.dtype = (
            batch_first,
            bidirectional,
            proj_size,
            dtype,
        )
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.directions = ("", "_reverse") if bidirectional else ("",)
        rows, width, bound = self.gates * hidden_size, proj_size or hidden_size, hidden_size**-0.5
        for layer in range(num_layers):
            inputs = len(self.directions) * width if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, inputs), "weight_hh": (rows, width)}
            if bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            if proj_size:
                shapes["weight_hr"] = (proj_size, hidden_size)
            for direction in self.directions:
                for name, shape in shapes.items():
                    value = jax.random.uniform(rngs.params(), shape, param_dtype, -bound, bound)
                    setattr(self, f"{name}_l{layer}{direction}", nnx.Param(value))

    def _step(self, carry: Carry, from_input: Array, from_hidden: Array, projection: Array | None) -> Carry:
        raise NotImplementedError

    def _scan(self, cell: str, xs: Array, carry: Carry, is_valid: Array | None) -> tuple[Carry, Array]:
        # Every step needs all features, so sharded weights are gathered once, before the loop.
        weights: dict[str, Any] = {}
        for name in ("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh"):
            if (found := getattr(self, f"{name}_{cell}", None)) is not None:
                weights[name] = gathered(found[...], range(found.ndim)).astype(xs.dtype)

        def linear(x: Array, source: str) -> Array:
            y = x @ weights[f"weight_{source}"].T
            return y + jnp.broadcast_to(weights[f"bias_{source}"], y.shape) if self.bias else y

        def step(carry: Carry, given: tuple[Array, Array | None]) -> tuple[Carry, Array]:
            from_input, is_valid = given
            new = self._step(carry, from_input, linear(carry[0], "hh"), weights.get("weight_hr"))
            if is_valid is None:
                return new, new[0]
            kept = tuple(jnp.where(is_valid, a, b) for a, b in zip(new, carry, strict=True))
            return kept, jnp.where(is_valid, new[0], 0)

        # The inputs' share of all steps is one large product.
        return jax.lax.scan(step, carry, (linear(xs, "ih"), is_valid), reverse=cell.endswith("_reverse"))

    def _run(
        self, x: Array, initial: Carry | None, widths: tuple[int, ...], lengths: ArrayLike | None
    ) -> tuple[Array, Carry]:
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"x must have 2 or 3 dimensions and {self.input_size} features, got shape {x.shape}"
            )
        dtype = self.dtype or jnp.promote_types(x.dtype, self.weight_ih_l0.dtype)  # type: ignore[attr-defined]
        is_swapped = self.batch_first and x.ndim == 3
        xs = gathered(jnp.asarray(x.swapaxes(0, 1) if is_swapped else x, dtype), (0, -1))
        shapes = [(self.num_layers * len(self.directions), *xs.shape[1:-1], width) for width in widths]
        if initial is None:
            initial = tuple(jnp.zeros(shape, dtype) for shape in shapes)
        if [state.shape for state in initial] != shapes:
            raise ValueError(f"hx must have the shapes {shapes}, got {[state.shape for state in initial]}")
        initial = tuple(gathered(jnp.asarray(state, dtype), (0, -1)) for state in initial)
        is_valid = None
        if lengths is not None:
            if jnp.shape(lengths) != xs.shape[1:-1]:
                raise ValueError(f"lengths must have the shape {xs.shape[1:-1]}, got {jnp.shape(lengths)}")
            is_valid = jax.vmap(lambda t: t < jnp.asarray(lengths))(jnp.arange(len(xs)))[..., None]
            xs = jnp.where(is_valid, xs, 0)  # NaN in the padding would reach the gradients.
        # Adding this shards the state as the batch is, which `scan` needs from its first step on.
        like_batch = jnp.zeros_like(xs.sum((0, -1)))[..., None]
        finals: list[Carry] = []
        for layer in range(self.num_layers):
            xs, outputs = self.dropout(xs) if layer else xs, []
            for direction in self.directions:
                carry = tuple(state[len(finals)] + like_batch for state in initial)
                carry, ys = self._scan(f"l{layer}{direction}", xs, carry, is_valid)
                finals.append(carry)
                outputs.append(ys)
            xs = jnp.concatenate(outputs, -1)
        return xs.swapaxes(0, 1) if is_swapped else xs, tuple(map(jnp.stack, zip(*finals, strict=True)))


class LSTM(_Recurrent):
    """`torch.nn.LSTM`, with its arguments, its parameters and their layouts, and its two biases.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of the hidden state.
        num_layers: The number of stacked layers.
        bias: Whether the layer has biases.
        batch_first: Sequences are (batch, time, features) instead of (time, batch, features).
        dropout: The rate of dropout between the stacked layers.
        bidirectional: Also run each layer backwards in time.
        proj_size: The size that an LSTM projects its hidden state to, or 0 for no projection.
        dtype: The dtype of the computation. None follows the input and the parameters.
        param_dtype: The dtype of the parameters.
        rngs: The random streams for the first weights, and for dropout.

    Examples:
        >>> lstm = jaxgrad.nn.LSTM(3, 4, num_layers=2, batch_first=True, rngs=nnx.Rngs(0))
        >>> output, (h, c) = lstm(jnp.ones((5, 7, 3)))
        >>> output.shape, h.shape
        ((5, 7, 4), (2, 5, 4))
    """

    gates = 4

    def _step(self, carry: Carry, from_input: Array, from_hidden: Array, projection: Array | None) -> Carry:
        admit, forget, candidate, emit = jnp.split(from_input + from_hidden, 4, -1)
        cell = jax.nn.sigmoid(forget) * carry[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
        return hidden if projection is None else hidden @ projection.T, cell

    def __call__(
        self, x: Array, hx: Carry | None = None, *, lengths: ArrayLike | None = None
    ) -> tuple[Array, Carry]:
        """Run over the sequence `x`, from the state `hx` or from zeros.

        With `lengths`, the result is torch's for a packed sequence, padded again with zeros.

        Returns:
            `(output, (h, c))`. `output` has the last layer's hidden state at each position, laid out like
                `x`, with both directions side by side. `h` and `c` are the final states, of shape (layers *
                directions, batch, features).

        Raises:
            ValueError: If the shape of `x`, `hx` or `lengths` does not fit the layer.
        """
        return self._run(x, hx, (self.proj_size or self.hidden_size, self.hidden_size), lengths)


class GRU(_Recurrent):
    """`torch.nn.GRU`, with its arguments, its parameters and their layouts, and its two biases.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of the hidden state.
        num_layers: The number of stacked layers.
        bias: Whether the layer has biases.
        batch_first: Sequences are (batch, time, features) instead of (time, batch, features).
        dropout: The rate of dropout between the stacked layers.
        bidirectional: Also run each layer backwards in time.
        proj_size: The size that an LSTM projects its hidden state to, or 0 for no projection.
        dtype: The dtype of the computation. None follows the input and the parameters.
        param_dtype: The dtype of the parameters.
        rngs: The random streams for the first weights, and for dropout.
    """

    gates = 3

    def _step(self, carry: Carry, from_input: Array, from_hidden: Array, projection: Array | None) -> Carry:
        inputs, hiddens = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
        reset, keep = (jax.nn.sigmoid(inputs[i] + hiddens[i]) for i in range(2))
        candidate = jnp.tanh(inputs[2] + reset * hiddens[2])
        return (candidate + keep * (carry[0] - candidate),)

    def __call__(
        self, x: Array, hx: Array | None = None, *, lengths: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """Run over the sequence `x`, from the state `hx` or from zeros.

        With `lengths`, the result is torch's for a packed sequence, padded again with zeros.

        Returns:
            `(output, h)`. `output` has the last layer's hidden state at each position, laid out like `x`,
                with both directions side by side. `h` is the final state, of shape (layers * directions,
                batch, hidden_size).

        Raises:
            ValueError: If the shape of `x`, `hx` or `lengths` does not fit the layer.
        """
        output, (hidden,) = self._run(x, None if hx is None else (hx,), (self.hidden_size,), lengths)
        return output, hidden
