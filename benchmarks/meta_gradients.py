"""The memory and time of a derivative through training, beside `scan` and Equinox's checkpointed loop.

The memory is the compiled program's temporaries. This needs no torch.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import optax

import jaxgrad
from benchmarks.steps import random_arrays
from benchmarks.timing import Side, interleave, print_table, ratio
from jaxgrad import optim

Loss = Callable[[Any, jax.Array], jax.Array]
Loop = Callable[[optax.GradientTransformation, Loss, Any, jax.Array], Any]


def by_unroll(tx: optax.GradientTransformation, loss: Loss, params: Any, batches: jax.Array) -> Any:
    return jaxgrad.unroll(tx, loss, params, tx.init(params), batches, remat=True)[0]


def by_scan(scan: Callable[..., Any], wrap: Callable[[Any], Any] = lambda step: step) -> Loop:
    def train(tx: optax.GradientTransformation, loss: Loss, params: Any, batches: jax.Array) -> Any:
        def step(carry: Any, batch: jax.Array) -> tuple[Any, None]:
            updates, state = tx.update(jax.grad(loss)(carry[0], batch), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return scan(wrap(step), (params, tx.init(params)), batches)[0][0]

    return train


CHECKPOINTED = "scan of checkpointed steps"
LOOPS: dict[str, Loop] = {
    "plain scan": by_scan(jax.lax.scan),
    CHECKPOINTED: by_scan(jax.lax.scan, functools.partial(jax.checkpoint, prevent_cse=False)),
    "Equinox, 16 checkpoints": by_scan(functools.partial(eqxi.scan, kind="checkpointed", checkpoints=16)),
    "unroll(remat=True)": by_unroll,
}


def after_training(loop: Loop, loss: Loss, lr: float, params: Any, batches: jax.Array) -> jax.Array:
    return loss(loop(optim.adam(lr), loss, params, batches), batches[0])


def compiled_side(fn: Callable[..., Any], *arguments: Any) -> Side:
    start = time.perf_counter()
    compiled = jax.jit(fn).lower(*arguments).compile()
    seconds = time.perf_counter() - start
    used = compiled.memory_analysis().temp_size_in_bytes
    return Side(lambda: jax.block_until_ready(compiled(*arguments)), seconds, used)


def meta_gradient(loop: Loop, loss: Loss, params: Any, batches: Any) -> Side:
    """With respect to the learning rate and the first weights."""
    return compiled_side(
        jax.grad(functools.partial(after_training, loop, loss), (0, 1)), 1e-3, params, batches
    )


def mlp_loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
    return jnp.mean((jnp.tanh(x @ params[0]) @ params[1] - x) ** 2)


def mlp(steps: int, width: int = 128) -> tuple[list[jax.Array], jax.Array]:
    """Return the weights, and batches that are small beside them."""
    params = [jnp.asarray(w / width**0.5) for w in random_arrays([(width, width)] * 2, 0)]
    return params, jnp.asarray(random_arrays([(steps, 1, 1)], 1)[0])


def long_run_loss(params: list[jax.Array], factor: jax.Array) -> jax.Array:
    return mlp_loss(params, factor * jnp.eye(16, len(params[0])))


def transformer_loss(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """The layers are scanned, and each has a checkpoint."""

    @jax.checkpoint
    def layer(h: jax.Array, weights: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        heads = (jax.nn.standardize(h) @ weights["qkv"]).reshape(*h.shape[:2], 12, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        h += attended.reshape(h.shape) @ weights["out"]
        return h + jax.nn.gelu(jax.nn.standardize(h) @ weights["up"]) @ weights["down"], None

    return jnp.mean(jax.lax.scan(layer, x, params)[0] ** 2)


def transformer(layers: int, width: int, tokens: int) -> tuple[dict[str, jax.Array], jax.Array]:
    """Return the weights, and two batches of two sequences."""
    factors = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    arrays = random_arrays([(layers, a * width, b * width) for a, b in factors.values()], 0)
    params = {name: jnp.asarray(0.02 * array) for name, array in zip(factors, arrays, strict=True)}
    return params, jnp.asarray(random_arrays([(2, 2, tokens, width)], 1)[0])


def long_runs(rounds: int) -> None:
    rows = []
    for steps in (1000, 997, 10_007):
        params, batches = mlp(steps)
        # A plain scan of 10,000 steps would take 15 GB.
        names = [name for name in LOOPS if steps <= 1000 or name != "plain scan"]
        sides = {name: meta_gradient(LOOPS[name], long_run_loss, params, batches) for name in names}
        by_rate = jax.jacfwd(functools.partial(after_training, by_unroll, long_run_loss))
        sides["unroll in forward mode, for the rate alone"] = compiled_side(by_rate, 1e-3, params, batches)
        times = interleave(sides, rounds)
        state = 3 * sum(p.nbytes for p in params)  # The weights, and Adam's two moments.
        for name, side in sides.items():
            figures = f"{side.temporary_bytes / state:.0f}", ratio(times, name, CHECKPOINTED)
            rows.append([str(steps), name, *figures, f"{side.compile_seconds:.1f}"])
    header = ["Steps", "Loop", "Temporaries, in states", "Time, to checkpointed steps", "Seconds to compile"]
    print_table("A derivative through many Adam steps", header, rows)


def deep_model(rounds: int) -> None:
    """The memory is for 32 layers of width 256 on 2,048 tokens. A smaller model is timed."""
    params, batches = transformer(32, 256, 2048)
    gradient = compiled_side(jax.grad(transformer_loss), params, batches[0]).temporary_bytes
    small = transformer(32, 64, 128)
    names = [CHECKPOINTED, "unroll(remat=True)"]
    times = interleave({name: meta_gradient(LOOPS[name], transformer_loss, *small) for name in names}, rounds)
    rows = []
    for name in names:
        used = meta_gradient(LOOPS[name], transformer_loss, params, batches).temporary_bytes
        rows.append([name, f"{used / gradient:.1f}", ratio(times, name, CHECKPOINTED)])
    header = ["Loop", "Temporaries, to a plain gradient's", "Time, to checkpointed steps"]
    print_table("A derivative through two Adam steps of a transformer", header, rows)


def benchmark(rounds: int) -> None:
    long_runs(rounds)
    deep_model(rounds)
