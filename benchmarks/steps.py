"""The workloads, and JAX's steps on them. This needs no torch."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.timing import Side
from jaxgrad import optim

Shapes = list[tuple[int, ...]]


def transformer(layers: int, vocabulary: int, width: int = 512) -> Shapes:
    shapes: Shapes = [(vocabulary, width), (512, width)]
    for _ in range(layers):
        for fan_in, fan_out in [(1, 3), (1, 1), (1, 4), (4, 1)]:
            shapes += [(fan_in * width, fan_out * width), (fan_out * width,)]
        shapes += [(width,)] * 4
    return shapes


WORKLOADS: dict[str, Shapes] = {
    "transformer": transformer(6, 8000),
    "small": [(16, 16), (16,)] * 250,
    "single": [(4096, 4096)],
    "transformer-10x": transformer(6, 8000) * 10,
    "small-10x": [(16, 16), (16,)] * 2500,
}

# What a run in half precision may chain after its optimizer.
AFTER_ADAMW: dict[str, Callable[[], optax.GradientTransformation]] = {
    "nothing": optax.identity,
    "kahan_sum": optim.kahan_sum,
    "round_stochastically": lambda: optim.round_stochastically(jax.random.key(0)),
    "ema": optim.ema,
}


def random_arrays(shapes: Shapes, seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def jax_side(step: Callable[..., Any], carry: Any, *inputs: Any) -> Side:
    """`step(carry, *inputs)` returns the next carry. The compile time includes tracing."""
    jitted, start = jax.jit(step, donate_argnums=0, keep_unused=True), time.perf_counter()
    compiled = jitted.lower(carry, *inputs).compile()
    seconds = time.perf_counter() - start

    def run() -> None:
        nonlocal carry
        carry = jitted(carry, *inputs)
        jax.block_until_ready(carry)

    return Side(run, seconds, compiled.memory_analysis().temp_size_in_bytes)


def step_of(tx: optax.GradientTransformation) -> Callable[..., Any]:
    def step(carry: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return step


def optax_side(tx: optax.GradientTransformation, params: list[np.ndarray], grads: list[jax.Array]) -> Side:
    own = [jnp.array(p) for p in params]
    return jax_side(step_of(tx), (own, tx.init(own)), grads)
