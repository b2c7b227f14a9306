"""`jaxgrad.nn.functional` beside the nearest thing that JAX has, and how its cost grows with the output."""

import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx

import jaxgrad
from benchmarks.timing import Side, interleave, print_table, ratio
from jaxgrad.nn import functional as F

Function = Callable[[jax.Array], jax.Array]
IMAGE = (8, 128, 128, 64)


def _resize(size: int, method: str, antialias: bool = False) -> Function:
    return lambda x: jax.image.resize(x, (len(x), size, size, x.shape[-1]), method, antialias)


def _pairs() -> dict[str, tuple[Function, Function]]:
    labels = jax.random.randint(jax.random.key(1), IMAGE[:-1], 0, IMAGE[-1])
    resized = functools.partial(functools.partial, F.interpolate)
    rngs = nnx.Rngs(0)
    return {
        "nearest to 256": (resized(size=256), _resize(256, "nearest")),
        "bilinear to 256": (resized(size=256, mode="bilinear"), _resize(256, "linear")),
        "bicubic to 200": (resized(size=200, mode="bicubic"), _resize(200, "cubic")),
        "bilinear to 48": (resized(size=48, mode="bilinear"), _resize(48, "linear")),
        "antialiased bicubic to 48": (
            resized(size=48, mode="bicubic", antialias=True),
            _resize(48, "cubic", True),
        ),
        "max_pool2d, 3 by 2": (
            lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
            lambda x: linen.max_pool(x, (3, 3), (2, 2), "SAME"),
        ),
        "avg_pool2d, 3 by 2": (
            lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True),
            lambda x: linen.avg_pool(x, (3, 3), (2, 2), "SAME"),
        ),
        "adaptive_avg_pool2d to 7": (
            lambda x: F.adaptive_avg_pool2d(x, 7),
            lambda x: x[:, :126, :126].reshape(len(x), 7, 18, 7, 18, -1).mean((2, 4)),
        ),
        "adaptive_max_pool2d to 7": (
            lambda x: F.adaptive_max_pool2d(x, 7),
            lambda x: linen.max_pool(x, (20, 20), (18, 18)),
        ),
        "cross_entropy": (
            lambda x: F.cross_entropy(x, labels),
            lambda x: optax.softmax_cross_entropy_with_integer_labels(x, labels).mean(),
        ),
        "embedding": (
            lambda x: F.embedding(labels, x.reshape(-1, 64), 0),
            lambda x: x.reshape(-1, 64)[labels],
        ),
        "ConvTranspose, 2 by 2": (
            jaxgrad.nn.ConvTranspose(64, 16, (2, 2), 2, rngs=rngs),
            nnx.ConvTranspose(64, 16, (2, 2), 2, rngs=rngs),
        ),
    }


def _both_passes(fn: Function) -> Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    def run(x: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        y, pullback = jax.vjp(fn, x)
        return y, pullback(g)[0]

    return jax.jit(run)


def _side(fn: Callable[..., object], *arguments: jax.Array) -> Side:
    return Side(lambda: jax.block_until_ready(fn(*arguments)))


def speed(rounds: int) -> None:
    x = jax.random.normal(jax.random.key(0), IMAGE)
    rows = []
    for name, (ours, native) in _pairs().items():
        g = jnp.ones_like(jax.eval_shape(lambda x, ours=ours: ours(x), x))
        sides = {}
        for side, fn in (("ours", ours), ("native", native)):
            sides[side] = _side(jax.jit(lambda x, fn=fn: fn(x)), x)
            sides[f"{side}, both"] = _side(_both_passes(fn), x, g)
        times = interleave(sides, rounds)
        rows.append([name, ratio(times, "ours", "native"), ratio(times, "ours, both", "native, both")])
    print_table(
        f"On an image of {IMAGE}, to JAX's nearest", ["function", "forward", "forward and backward"], rows
    )


def growth() -> None:
    x = jax.ShapeDtypeStruct((1, 100, 100, 8), jnp.float32)
    rows = []
    for name, make in {
        "bicubic": lambda size: functools.partial(F.interpolate, size=size, mode="bicubic"),
        "antialiased": lambda size: functools.partial(
            F.interpolate, size=size, mode="bicubic", antialias=True
        ),
        "adaptive_avg_pool2d": lambda size: functools.partial(F.adaptive_avg_pool2d, output_size=size),
        "adaptive_max_pool2d": lambda size: functools.partial(F.adaptive_max_pool2d, output_size=size),
    }.items():
        row = [name]
        for size in (257, 4099):
            y = jax.eval_shape(make(size), x)
            start = time.perf_counter()
            temporaries = _both_passes(make(size)).lower(x, y).compile().memory_analysis().temp_size_in_bytes
            row.append(f"{time.perf_counter() - start:.2f} s, {temporaries / (4 * y.size):.1f}")
        rows.append(row)
    print_table(
        "Compile time, and temporaries in outputs, of both passes", ["function", "to 257", "to 4,099"], rows
    )


def benchmark(rounds: int) -> None:
    speed(rounds)
    growth()
