"""The table of `make power`: torch functions, each with a right port and a subtly wrong one."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax import lax, nn
from jax.scipy import special
from torch.nn import functional as F

import jaxgrad
import torch_ref

ALL = ("float64", "float32", "bfloat16", "float16")
FULL = ALL[:2]
Function = Callable[..., Any]


class Draw:
    """Seeded inputs in one dtype."""

    def __init__(self, seed: int, dtype: str) -> None:
        self.rng, self.dtype = np.random.default_rng(seed), jnp.dtype(dtype)

    def normal(self, *shape: int, scale: float = 1, mean: float = 0) -> np.ndarray:
        return (self.rng.standard_normal(shape) * scale + mean).astype(self.dtype)

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        return self.rng.uniform(low, high, shape).astype(self.dtype)

    def labels(self, classes: int, *shape: int) -> np.ndarray:
        return self.rng.integers(0, classes, shape)


@dataclasses.dataclass
class Row:
    name: str
    """The function, and the wrong port's fault."""
    torch_fn: Function
    right: Function
    wrong: Function
    inputs: Callable[[Draw], list[np.ndarray]] = lambda d: [d.normal(8, 32)]
    probes: bool = False
    """The inputs do not reach the fault."""
    dtypes: tuple[str, ...] = ALL


def upcast(fn: Function) -> Function:
    """`fn` computed in at least float32, as torch's fused kernels compute."""

    def wrapped(*xs: jax.Array) -> jax.Array:
        dtype = jnp.promote_types(xs[0].dtype, jnp.float32)
        wide = [x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in xs]
        return fn(*wide).astype(xs[0].dtype)

    return wrapped


def normalised(axes: Any = -1, eps: float = 1e-5, ddof: int = 0) -> Function:
    return upcast(
        lambda x: (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True, ddof=ddof) + eps)
    )


def rms_norm(x: jax.Array, eps: float = 1e-6) -> jax.Array:
    y = x.astype(jnp.float32)
    return (y * lax.rsqrt((y * y).mean(-1, keepdims=True) + eps)).astype(x.dtype)


def llama_norm(x: torch.Tensor) -> torch.Tensor:
    y = x.float()
    return (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, width: int = 16, diagonal: int = 99) -> jax.Array:
    scores = q @ k.mT / math.sqrt(width)
    return nn.softmax(jnp.where(jnp.tri(q.shape[-2], k=diagonal, dtype=bool), scores, -jnp.inf)) @ v


def conv(stride: int, padding: Any) -> Function:
    return lambda x, w: lax.conv(x, w, (stride, stride), padding)


def pooled(x: jax.Array, initial: float, op: Function, size: int = 3) -> jax.Array:
    return lax.reduce_window(x, initial, op, (1, 1, size), (1, 1, 2), ((0, 0), (0, 0), (1, 1)))


def torch_rotary(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    angles = positions[:, None] * 10000.0 ** (-torch.arange(16) / 16)
    return x * angles.cos().to(x.dtype)


def rotary(x: jax.Array, positions: jax.Array, base: float = 10000.0) -> jax.Array:
    return x * jnp.cos(positions[:, None] * base ** (-jnp.arange(16) / 16)).astype(x.dtype)


def torch_rnn(xs: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(x + h @ w)
    return h


def rnn(xs: jax.Array, w: jax.Array, carried: Function = lambda h: h) -> jax.Array:
    return lax.scan(lambda h, x: (jnp.tanh(x + carried(h) @ w), None), jnp.zeros_like(xs[0]), xs)[0]


def unit(x: jax.Array, eps: float = 1e-12) -> jax.Array:
    return x / jnp.maximum(jaxgrad.safe_norm(x, axis=-1, keepdims=True), eps)


def gelu(x: jax.Array) -> jax.Array:
    return nn.gelu(x, approximate=False)


def leaky(slope: float) -> Function:
    return lambda x: jnp.where(x > 0, x, slope * x)


def lowest(x: Any) -> float:
    return torch.finfo(x.dtype).min if torch.is_tensor(x) else float(jnp.finfo(x.dtype).min)


def pair(d: Draw) -> list[np.ndarray]:
    return [d.normal(8, 32), d.normal(8, 32)]


def classes(d: Draw) -> list[np.ndarray]:
    return [d.normal(32, 50), d.labels(50, 32)]


def padded_classes(d: Draw) -> list[np.ndarray]:
    return [d.normal(200, 10), np.concatenate([[-100], d.labels(10, 199)])]


def mostly_masked(d: Draw) -> list[np.ndarray]:
    return [d.normal(8, 32), np.arange(32) >= 4]


def qkv(d: Draw) -> list[np.ndarray]:
    return [d.normal(2, 12, 16) for _ in range(3)]


def images(d: Draw) -> list[np.ndarray]:
    return [d.normal(2, 4, 8, 8), d.normal(6, 4, 3, 3, scale=0.2)]


def signals(d: Draw) -> list[np.ndarray]:
    return [d.normal(2, 3, 16)]


def positive(d: Draw) -> list[np.ndarray]:
    return [d.uniform(0.5, 4, 8, 32)]


def definite(d: Draw) -> list[np.ndarray]:
    a = d.normal(12, 12)
    return [(a @ a.T / 12 + np.eye(12)).astype(d.dtype)]


stop, entropy = lax.stop_gradient, optax.softmax_cross_entropy_with_integer_labels
WEIGHT = np.random.default_rng(7).standard_normal((32, 8), np.float32)

# fmt: off
ACTIVATIONS = [
    Row("relu: leaky", F.relu, nn.relu, leaky(0.01)),
    Row("relu: one channel 0.1% larger", F.relu, nn.relu, upcast(lambda x: nn.relu(x).at[:, 7].mul(1.001))),
    Row("relu6: no upper bound", F.relu6, nn.relu6, nn.relu, probes=True),
    Row("leaky_relu: slope at 0", F.leaky_relu, leaky(0.01), nn.leaky_relu, probes=True),
    Row("leaky_relu: 0.21 for 0.2", lambda x: F.leaky_relu(x, 0.2), leaky(0.2), leaky(0.21)),
    Row("abs: slope at 0", torch.abs, lambda x: x * jnp.sign(x), jnp.abs, probes=True),
    Row("clamp: bound 0.31 for 0.3", lambda x: x.clamp(max=0.3), lambda x: jnp.minimum(x, 0.3), lambda x: jnp.minimum(x, 0.31)),
    Row("gelu: tanh form", F.gelu, gelu, nn.gelu),
    Row("tanh gelu: sigmoid form", lambda x: F.gelu(x, approximate="tanh"), nn.gelu, lambda x: x * nn.sigmoid(1.702 * x)),
    Row("silu: gate not differentiated", F.silu, nn.silu, lambda x: x * stop(nn.sigmoid(x))),
    Row("mish: silu", F.mish, nn.mish, nn.silu),
    Row("elu: celu", lambda x: F.elu(x, 1.1), lambda x: nn.elu(x, 1.1), lambda x: nn.celu(x, 1.1)),
    Row("selu: constants of three digits", F.selu, nn.selu, lambda x: 1.05 * nn.elu(x, 1.67)),
    Row("softplus: beta left out", lambda x: F.softplus(x, 1.02), lambda x: nn.softplus(1.02 * x) / 1.02, nn.softplus),
    Row("hardswish: slope 0.17", F.hardswish, nn.hard_swish, lambda x: x * jnp.clip(0.17 * x + 0.5, 0, 1), lambda d: [d.uniform(-2.9, 2.9, 256)]),
    Row("logsigmoid: eps in the log", F.logsigmoid, nn.log_sigmoid, lambda x: jnp.log(nn.sigmoid(x) + 1e-4)),
    Row("tanh: 1% larger", torch.tanh, jnp.tanh, lambda x: 1.01 * jnp.tanh(x)),
    Row("saturated tanh: input clipped", torch.tanh, jnp.tanh, lambda x: jnp.tanh(jnp.clip(x, -5, 5)), lambda d: [d.normal(256, scale=20)]),
    Row("glu: halves swapped", F.glu, nn.glu, lambda x: nn.glu(jnp.roll(x, 16, -1))),
    Row("exp: floor under small values", torch.exp, jnp.exp, lambda x: jnp.maximum(jnp.exp(x), 0.01), lambda d: [d.normal(256, scale=2.5)]),
    Row("erf: tanh", torch.erf, special.erf, lambda x: jnp.tanh(1.2 * x)),
    Row("log: NaN hidden", torch.log, jnp.log, lambda x: jnp.nan_to_num(jnp.log(x))),
    Row("sqrt: eps inside", torch.sqrt, jnp.sqrt, lambda x: jnp.sqrt(x + 1e-4), positive),
    Row("digamma: its series", torch.digamma, upcast(special.digamma), lambda x: jnp.log(x) - 0.5 / x, positive),
    Row("round: halves go up", torch.round, jnp.round, lambda x: jnp.floor(x + 0.5), probes=True),
    Row("remainder: sign of the dividend", lambda x: x % 0.75, lambda x: x % 0.75, lambda x: jnp.fmod(x, 0.75)),
]
NORMS = [
    Row("layer_norm: eps 1e-6", lambda x: F.layer_norm(x, (32,)), normalised(), normalised(eps=1e-6), lambda d: [d.normal(8, 32, scale=0.3)]),
    Row("layer_norm: unbiased, width 2048", lambda x: F.layer_norm(x, (2048,)), normalised(), normalised(ddof=1), lambda d: [d.normal(2, 2048)]),
    Row("layer_norm, mean 50: unbiased", lambda x: F.layer_norm(x, (256,)), normalised(), normalised(ddof=1), lambda d: [d.normal(4, 256, mean=50)]),
    Row("float32 rms_norm: eps 1e-5", llama_norm, rms_norm, lambda x: rms_norm(x, 1e-5), lambda d: [d.normal(8, 32, scale=0.3)]),
    Row("batch_norm after a bias: unbiased", lambda x, b: F.batch_norm(x + b, None, None, training=True), lambda x, b: normalised(0)(x + b), lambda x, b: normalised(0, ddof=1)(x + b), lambda d: [d.normal(128, 8), d.normal(8)]),
    Row("instance_norm: over the batch too", F.instance_norm, normalised(), normalised((0, 2)), signals),
    Row("normalize: eps 1e-3", F.normalize, upcast(unit), upcast(lambda x: unit(x, 1e-3)), probes=True),
    Row("normalize: norm not differentiated", F.normalize, unit, lambda x: x / stop(jnp.linalg.norm(x, axis=1, keepdims=True))),
    Row("std: biased", lambda x: x.std(-1), lambda x: x.std(-1, ddof=1), lambda x: x.std(-1), lambda d: [d.normal(4, 512)]),
]
REDUCTIONS = [
    Row("sum of 1e5: one left out", torch.sum, jnp.sum, lambda x: x[1:].sum(), lambda d: [d.normal(10**5)]),
    Row("cumsum: exclusive", lambda x: x.cumsum(-1), upcast(lambda x: x.cumsum(-1)), lambda x: x.cumsum(-1) - x),
    Row("max: ties share the gradient", lambda x: x.max(-1).values, lambda x: jnp.take_along_axis(x, x.argmax(-1)[:, None], -1)[:, 0], lambda x: x.max(-1), probes=True),
    Row("logsumexp: overflows", lambda x: x.logsumexp(-1), lambda x: nn.logsumexp(x, -1), lambda x: jnp.log(jnp.exp(x).sum(-1)), probes=True),
    Row("softmax: temperature 1.01", lambda x: x.softmax(-1), nn.softmax, lambda x: nn.softmax(x / 1.01)),
    Row("sort: gradient not permuted", lambda x: x.sort(stable=True).values, jnp.sort, lambda x: x + stop(jnp.sort(x) - x)),
    Row("argmax: the last of a tie", lambda x: x.argmax(-1), lambda x: x.argmax(-1), lambda x: 31 - x[:, ::-1].argmax(-1), probes=True),
    Row("mask of -1e4: logits off by 0.01", lambda x, m: x.masked_fill(m, -1e4), lambda x, m: jnp.where(m, -1e4, x), lambda x, m: jnp.where(m, -1e4, x + 0.01), mostly_masked),
    Row("mask of finfo.min: scores scaled", lambda x, m: x.masked_fill(m, lowest(x)), lambda x, m: jnp.where(m, lowest(x), x), lambda x, m: jnp.where(m, lowest(x), x + stop(x) / 100), mostly_masked),
    Row("masked softmax: mask leaks", lambda x, m: x.masked_fill(m, -math.inf).softmax(-1), lambda x, m: nn.softmax(x, where=~m), lambda x, m: nn.softmax(x - 9 * m), mostly_masked),
]
LOSSES = [
    Row("cross entropy: smoothing left out", lambda x, y: F.cross_entropy(x, y, label_smoothing=0.01), upcast(lambda x, y: (0.99 * entropy(x, y) - 0.01 * nn.log_softmax(x).mean(-1)).mean()), lambda x, y: entropy(x, y).mean(), classes),
    Row("cross entropy: padding counted", F.cross_entropy, upcast(lambda x, y: entropy(x, y.clip(0)).mean(where=y >= 0)), lambda x, y: (entropy(x, y.clip(0)) * (y >= 0)).mean(), padded_classes),
    Row("mse: halved", F.mse_loss, lambda x, y: optax.squared_error(x, y).mean(), lambda x, y: optax.l2_loss(x, y).mean(), pair),
    Row("smooth_l1: huber", lambda x, y: F.smooth_l1_loss(x, y, beta=0.99), lambda x, y: optax.huber_loss(x, y, delta=0.99).mean() / 0.99, lambda x, y: optax.huber_loss(x, y, delta=0.99).mean(), pair),
    Row("binary cross entropy: clipped", lambda x, y: F.binary_cross_entropy_with_logits(x, y), lambda x, y: optax.sigmoid_binary_cross_entropy(x, y).mean(), lambda x, y: optax.sigmoid_binary_cross_entropy(jnp.clip(x, -6, 6), y).mean(), lambda d: [d.normal(256, scale=3), d.uniform(0, 1, 256)]),
    Row("cosine similarity: eps added", F.cosine_similarity, upcast(optax.cosine_similarity), lambda x, y: (x * y).sum(-1) / (jnp.linalg.norm(x, axis=1) * jnp.linalg.norm(y, axis=1) + 0.01), pair),
]
LAYERS = [
    Row("matmul over 4096: 0.01% larger", torch.matmul, jnp.matmul, upcast(lambda a, b: 1.0001 * a @ b), lambda d: [d.normal(4, 4096), d.normal(4096, 4)]),
    Row("linear: square weight not transposed", F.linear, lambda x, w: x @ w.T, jnp.matmul, lambda d: [d.normal(4, 16), d.normal(16, 16)]),
    Row("float32 closure: 0.1% larger", lambda x: (x.float() @ torch.tensor(WEIGHT)).tanh(), lambda x: jnp.tanh(x.astype("float32") @ WEIGHT), lambda x: jnp.tanh(x.astype("float32") @ (WEIGHT * 1.001))),
    Row("conv: kernel flipped", lambda x, w: F.conv2d(x, w, padding=1), conv(1, "SAME"), lambda x, w: conv(1, "SAME")(x, w[..., ::-1, ::-1]), images),
    Row("strided conv: SAME padding", lambda x, w: F.conv2d(x, w, stride=2, padding=1), conv(2, [(1, 1)] * 2), conv(2, "SAME"), images),
    Row("avg_pool: padding not counted", lambda x: F.avg_pool1d(x, 3, 2, 1), lambda x: pooled(x, 0.0, lax.add) / 3, lambda x: pooled(x, 0.0, lax.add) / pooled(jnp.ones_like(x), 0.0, lax.add), signals),
    Row("max_pool: padded with 0", lambda x: F.max_pool1d(x, 3, 2, 1), lambda x: pooled(x, -math.inf, lax.max), lambda x: pooled(x, -math.inf, lax.max).at[..., 0].max(0), lambda d: [d.normal(8, 4, 8)]),
    Row("reflect padding: symmetric", lambda x: F.pad(x, (2, 2), "reflect"), lambda x: jnp.pad(x, ((0, 0), (2, 2)), "reflect"), lambda x: jnp.pad(x, ((0, 0), (2, 2)), "symmetric")),
    Row("downsampling: antialiased", lambda x: F.interpolate(x, 8, mode="linear"), lambda x: jax.image.resize(x, (2, 3, 8), "linear", antialias=False), lambda x: jax.image.resize(x, (2, 3, 8), "linear"), signals),
    Row("embedding: padding row trained", lambda w, i: F.embedding(i, w, padding_idx=0), lambda w, i: jnp.where(i[:, None] == 0, stop(w[i]), w[i]), lambda w, i: w[i], lambda d: [d.normal(6, 8), np.arange(20) % 6]),
    Row("attention: width 17 for 16", F.scaled_dot_product_attention, attention, lambda *a: attention(*a, width=17), qkv),
    Row("causal attention: sees one ahead", lambda *a: F.scaled_dot_product_attention(*a, is_causal=True), lambda *a: attention(*a, diagonal=0), lambda *a: attention(*a, diagonal=1), qkv),
    Row("rotary to 2048: base 10001", torch_rotary, rotary, lambda x, p: rotary(x, p, 10001.0), lambda d: [d.normal(2048, 16), np.arange(2048)]),
    Row("rnn: state detached", torch_rnn, rnn, lambda xs, w: rnn(xs, w, stop), lambda d: [d.normal(6, 2, 8), d.normal(8, 8, scale=0.3)]),
]
GRADIENT_OPS = [
    Row("clip_gradient at 5: left out", lambda x: torch_ref.clip_gradient(x, -5, 5), lambda x: jaxgrad.clip_gradient(x, -5, 5), lambda x: x),
    Row("clip_gradient_norm at 100: left out", lambda x: torch_ref.clip_gradient_norm(x, 100), lambda x: jaxgrad.clip_gradient_norm(x, 100), lambda x: x),
    Row("reverse_gradient: 0.99 for 1", torch_ref.reverse_gradient, jaxgrad.reverse_gradient, lambda x: jaxgrad.reverse_gradient(x, 0.99)),
    Row("lower_bound: maximum", lambda x: torch_ref.lower_bound(x, 0.25), lambda x: jaxgrad.lower_bound(x, 0.25), lambda x: jnp.maximum(x, 0.25)),
    Row("float8 rounding: the other format", lambda x: torch_ref.round_to_dtype(x, forward="float8_e4m3fn"), lambda x: jaxgrad.round_to_dtype(x, forward="float8_e4m3fn"), lambda x: jaxgrad.round_to_dtype(x, forward="float8_e5m2")),
    Row("bfloat16 rounding: left out", lambda x: torch_ref.round_to_dtype(x, forward="bfloat16"), lambda x: jaxgrad.round_to_dtype(x, forward="bfloat16"), lambda x: x, dtypes=FULL),
]
PRECISION = [
    Row("tanh: in bfloat16", torch.tanh, jnp.tanh, lambda x: jnp.tanh(x.astype("bfloat16")).astype(x.dtype), dtypes=(*FULL, "float16")),
    Row("matmul: in float16", torch.matmul, jnp.matmul, lambda a, b: (a.astype("float16") @ b.astype("float16")).astype(a.dtype), lambda d: [d.normal(8, 64), d.normal(64, 8)], dtypes=FULL),
    Row("variance: by the mean of squares", lambda x: x.var(-1, correction=0), upcast(lambda x: x.var(-1)), lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, lambda d: [d.normal(16, 64, mean=3000)], dtypes=("float32",)),
    Row("expm1: exp minus 1", torch.expm1, jnp.expm1, lambda x: jnp.exp(x) - 1, lambda d: [d.normal(256, scale=1e-4)], dtypes=ALL[1:]),
    Row("sum: one by one", lambda x: x.sum(0), lambda x: x.sum(0), lambda x: lax.scan(lambda s, y: (s + y, None), 0 * x[0], x)[0], lambda d: [d.uniform(0, 1, 8192, 4)], dtypes=ALL[2:]),
]
ALGEBRA = [
    Row("cholesky: jitter added", lambda a: torch.linalg.cholesky((a + a.T) / 2), jnp.linalg.cholesky, lambda a: jnp.linalg.cholesky(a + 1e-4 * jnp.eye(12, dtype=a.dtype)), definite, dtypes=FULL),
    Row("solve: transposed", lambda a, b: torch.linalg.solve(a.triu(), b), lambda a, b: jnp.linalg.solve(jnp.triu(a), b), lambda a, b: jnp.linalg.solve(jnp.triu(a).T, b), lambda d: [*definite(d), d.normal(12)], dtypes=FULL),
    Row("rfft: conjugated", torch.fft.rfft, jnp.fft.rfft, lambda x: jnp.fft.rfft(x).conj(), dtypes=FULL),
    Row("hann window: symmetric", lambda x: x * torch.hann_window(400), lambda x: x * jnp.hanning(401)[:-1].astype(x.dtype), lambda x: x * jnp.hanning(400).astype(x.dtype), lambda d: [d.normal(400)], dtypes=FULL),
]
# fmt: on
ROWS = ACTIVATIONS + NORMS + REDUCTIONS + LOSSES + LAYERS + GRADIENT_OPS + PRECISION + ALGEBRA
