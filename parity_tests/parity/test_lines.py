"""A failure names the line on each side, and the code that equals torch's call."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional as F

import jaxgrad
from jaxgrad import optim, parity, port
from jaxgrad.parity._cause import fixes
from parity_tests.helpers import normal
from scripts import traps

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (3, 5, 8), "float32")


def torch_block(x):
    x = x.tanh() * 2
    x = x + F.gelu(x)
    return x.softmax(-1).cumsum(1)


def block(x, gelu=lambda x: jax.nn.gelu(x, approximate=False)):
    x = jnp.tanh(x) + jnp.tanh(x)  # Written otherwise, and right.
    x = x + gelu(x)
    return jax.nn.softmax(x).cumsum(1)


def approximate(x):
    return jax.nn.gelu(x)


def in_bfloat16(x):
    narrow = x.astype(jnp.bfloat16)
    return jax.nn.gelu(narrow, approximate=False).astype(x.dtype)


def half_a_gradient(x):
    y = jax.nn.gelu(x, approximate=False)
    return jaxgrad.scaled_gradient(y, 0.5)


def without_a_gradient(x):
    x = jax.lax.stop_gradient(x)
    return jax.nn.gelu(x, approximate=False)


def in_a_scan(x):
    def step(x, gain):
        return x * gain, None

    return jax.nn.gelu(jax.lax.scan(step, x, jnp.array([1, 1, 1.01]))[0], approximate=False)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("gelu", "code", "said"),
    [
        pytest.param(
            approximate,
            "return jax.nn.gelu(x)",
            "jax.nn.gelu(x, approximate=False)",
            marks=pytest.mark.versions,
        ),
        (jax.jit(jax.vmap(jax.checkpoint(approximate))), "return jax.nn.gelu(x)", "x = x + F.gelu(x)"),
        (in_bfloat16, "narrow = x.astype(jnp.bfloat16)", "x.astype(jnp.float32)"),
        pytest.param(
            half_a_gradient,
            "return jaxgrad.scaled_gradient(y, 0.5)",
            "backward pass",
            marks=pytest.mark.versions,
        ),
        (without_a_gradient, "x = jax.lax.stop_gradient(x)", "backward pass"),
        pytest.param(
            in_a_scan, "return x * gain, None", "at index 2 of the scan", marks=pytest.mark.versions
        ),
    ],
)
def test_the_line_of_a_function(gelu, code, said):
    report = parity.check(torch_block, lambda x: block(x, gelu), X, cotangents=normal(1, X.shape, "float32"))
    for failure in report.failures:
        assert failure.jax_at.code == code and failure.jax_at.file == __file__ and said in str(failure), (
            report
        )
        assert failure.torch_at.function == "torch_block"


def test_a_recording_has_the_lines_and_a_report_keeps_them_as_text(tmp_path):
    parity.record(torch_block, X, order=0).save(tmp_path / "torch.zip")
    report = parity.replay(tmp_path / "torch.zip", lambda x: block(x, approximate) * (1 < 2))
    line = torch_block.__code__.co_firstlineno + 2
    assert str(report.failures[0].torch_at) == f"test_lines.py:{line}, in torch_block: gelu"
    assert json.loads(report.to_json())["findings"][0]["torch_at"]["line"] == line
    tagged = parity.check(torch.sin, lambda x: jnp.cos(x) * len("<b>"), X, order=0)._repr_html_()
    assert "&lt;b&gt;" in tagged


def test_a_second_derivative():
    def port_of_square(x):
        return x * jax.lax.stop_gradient(x) * 2 - jax.lax.stop_gradient(x * x)

    (failure,) = parity.check(torch.square, port_of_square, X, order=2).failures
    assert failure.what == "second derivative" and failure.jax_at.function == "port_of_square"


def test_an_error_in_the_search_leaves_the_verdict_and_is_logged(monkeypatch, search_errors):
    monkeypatch.setattr(fixes, "fix_for", lambda *args: 1 / 0)
    (failure,) = parity.check(torch.sin, jnp.cos, X, order=0).failures
    assert "line is unknown, since the search for it raised ZeroDivisionError" in failure.detail
    assert isinstance(search_errors.pop(), ZeroDivisionError)


def test_an_unknown_place_is_called_unknown():
    (failure,) = parity.check(torch.sin, lambda x: np.cos(np.asarray(x)), X, order=0).failures
    assert (
        failure.jax_at is failure.torch_at is None
        and "line is unknown, since the port cannot be traced" in str(failure)
    )


def test_autocast_against_one_dtype_for_all():
    def with_autocast(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x + x @ x.mT @ x

    def ported(x, cast=lambda x: x.astype(jnp.bfloat16)):
        narrow = x.astype(jnp.bfloat16)
        return cast(x) + narrow @ narrow.mT @ narrow

    fix = parity.check(with_autocast, ported, X, order=0).failures[0].fix
    parity.check(with_autocast, lambda x: ported(x, eval(f"lambda x: {fix}")), X).assert_ok()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("example", [example for trap in fixes.TRAPS.values() for example in trap.examples])
def test_every_fix_passes(example):
    fix = traps.fix_of(example)
    parity.check(traps.torch_function(example), traps.jax_function(example, fix), traps.X).assert_ok()


@pytest.mark.slow
@pytest.mark.parametrize(
    "example",
    [
        "F.scaled_dot_product_attention(x, key, value, mask, enable_gqa=True)",
        "F.pad(x, (-1, 2), value=3.0)",
        "x.std(False)",
        "torch.var(x, dim=(1, 2), correction=2, keepdim=True)",
        "F.interpolate(x, scale_factor=1.5, mode='bilinear', align_corners=False)",
        "F.conv2d(x, kernel2d, padding='same', dilation=2)",
    ],
)
def test_fixes_follow_the_arguments(example):
    test_every_fix_passes(example)


def rotate_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.o = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        angles = torch.arange(5)[:, None, None] * 100.0 ** -torch.tensor([0, 0.5])
        q, k = (
            rotate_halves(layer(x).unflatten(-1, (2, 4)), angles.cos(), angles.sin())
            for layer in (self.q, self.k)
        )
        mixed = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), k.transpose(1, 2), scale=0.3
        )
        return self.o(mixed.transpose(1, 2).flatten(2))


class FlaxAttention(nnx.Module):
    def __init__(self, fault):
        rngs = nnx.Rngs(0)
        self.fault = fault
        self.q = nnx.LinearGeneral(8, (2, 4), rngs=rngs)
        self.k = nnx.Einsum("btd,hdk->bthk", (2, 8, 4), (2, 4), rngs=rngs)
        self.o = nnx.LinearGeneral((2, 4), 8, axis=(-2, -1), rngs=rngs)

    def rotate(self, x):
        frequencies = (1000.0 if self.fault == "base" else 100.0) ** -jnp.array([0, 0.5])
        angles = jnp.arange(5)[:, None, None] * frequencies
        a, b = (x[..., ::2], x[..., 1::2]) if self.fault == "pairs" else jnp.split(x, 2, -1)
        return jnp.concatenate(
            [a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1
        )

    def __call__(self, x):
        q, k = self.rotate(self.q(x)), self.rotate(self.k(x))
        return self.o(jax.nn.dot_product_attention(q, k, k, scale=None if self.fault == "scale" else 0.3))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("fault", "in_jax", "said"),
    [
        ("base", "frequencies =", "angles = torch"),
        ("pairs", "a, b =", "jnp.split(x, 2"),
        ("scale", "return self.o", "scale=0.3"),
    ],
)
def test_a_right_layer_with_heads_is_not_blamed_for_the_attention(fault, in_jax, said):
    torch.manual_seed(
        8
    )  # With these weights, the keys' halves correlate best with torch's in a wrong layout.
    mapping = port.match(Attention(), FlaxAttention(fault))
    mapping.copy_weights()
    (failure,) = parity.check_model(mapping, X, modes=("eval",)).failures
    assert (
        failure.name.startswith("between") and failure.jax_at.code.startswith(in_jax) and said in str(failure)
    ), failure


def test_experts_that_run_on_all_tokens_hide_no_fault():
    def routed(m, x):
        y, chosen = torch.zeros_like(x), m["gate"](x).argmax(-1)
        for i, name in enumerate("ab"):
            y[chosen == i] = F.silu(m[name](x[chosen == i])).tanh()
        return y

    def dense(m, x):
        outputs = [jax.nn.silu(m[name](x)) for name in "ab"]
        outputs = [jnp.sin(y) for y in outputs]
        return jnp.where(m["gate"](x).argmax(-1, keepdims=True) == 0, *outputs)

    torch.manual_seed(0)
    sizes = {"gate": 2, "a": 8, "b": 8}
    model = nn.ModuleDict({name: nn.Linear(8, size) for name, size in sizes.items()})
    mapping = port.match(
        model, nnx.Dict({name: nnx.Linear(8, size, rngs=nnx.Rngs(0)) for name, size in sizes.items()})
    )
    mapping.copy_weights()
    (failure,) = parity.check_model(mapping, X, modes=("eval",), torch_fn=routed, flax_fn=dense).failures
    assert (failure.torch_at.operation, failure.jax_at.operation) == ("tanh", "sin"), failure


def test_a_padding_row():
    mapping = port.match(nn.Embedding(6, 4, padding_idx=0), nnx.Embed(6, 4, rngs=nnx.Rngs(0)))
    mapping.copy_weights()
    (failure,) = parity.check_model(mapping, np.array([[3, 1, 0, 0]])).failures
    assert "padding_idx=0" in failure.fix and failure.jax_at.operation == "Embed"


def mean_of_means(net, calls):
    return sum(jnp.mean(net(x) ** 2) for (x,), _ in calls) / 2


def without_the_gain(net, calls):
    return sum(jnp.sum((net(x) / 2**0.5) ** 2) for (x,), _ in calls) / 27


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("loss", "said"), [(mean_of_means, "The loss is"), (without_the_gain, "times 0.5")])
def test_a_step_with_other_gradients_has_a_line_and_no_untested_cause(loss, said):
    model, net = nn.Linear(8, 3), nnx.Linear(8, 3, rngs=nnx.Rngs(0))
    mapping, adam = port.match(model, net), torch.optim.Adam(model.parameters())
    optimizer = port.resume(mapping, adam)
    with parity.watch(model, steps=1) as run:
        for x in (X[0], X[1, :4]):
            (model(torch.tensor(x)).square().sum() / 27).backward()
        adam.step()
    report = parity.check_run(
        run, mapping, optimizer, lambda net, opt, calls: opt.update(net, nnx.grad(loss)(net, calls))
    )
    first = report.failures[0]
    assert first.jax_at.line == loss.__code__.co_firstlineno + 1 and first.torch_at.file == __file__
    assert said in first.detail and "sums them" not in str(report), report


def test_the_rate_is_not_blamed_for_a_decay():
    model, net = nn.Linear(8, 3), nnx.Linear(8, 3, rngs=nnx.Rngs(0))
    mapping = port.match(model, net)
    with parity.watch(model, steps=1) as run:
        (0 * model(torch.tensor(X)).sum()).backward()
        torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.1).step()
    optimizer = nnx.Optimizer(net, optim.adamw(0.1, weight_decay=0.2), wrt=nnx.Param)
    report = parity.check_run(
        run, mapping, optimizer, lambda net, opt, _: opt.update(net, nnx.grad(lambda _: 0.0)(net))
    )
    assert "more weight decay" in report.failures[0].detail and "learning rate" not in str(report), report


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "is_fused"), [("float64", False), ("float32", True)])
def test_clipping_is_not_blamed_on_a_gradient_that_has_cancelled_or_is_fused(dtype, is_fused):
    class Theirs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.norm = torch.nn.Linear(3, 4), torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)
            self.first = torch.nn.Linear(3, 3)
            self.first_norm = torch.nn.BatchNorm1d(3)

        def forward(self, x):
            x = self.first_norm(self.first(x))
            return self.norm(self.a(x) * self.b(x)).sin()

    class Ours(nnx.Module):
        def __init__(self):
            options = {"param_dtype": dtype, "rngs": nnx.Rngs(0)}
            self.first = nnx.Linear(3, 3, **options)
            self.parts = nnx.List([nnx.Linear(3, n, **options) for n in ([8] if is_fused else [4, 4])])
            self.first_norm, self.norm = (jaxgrad.nn.BatchNorm(n, param_dtype=dtype) for n in (3, 4))

        def __call__(self, x):
            x = self.first_norm(self.first(x))
            a, b = jnp.split(self.parts[0](x), 2, -1) if is_fused else (part(x) for part in self.parts)
            return jnp.sin(self.norm(a * b))

    def step(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: jnp.sum(net(x) ** 2))(net))

    torch.manual_seed(0)
    model = Theirs().to(getattr(torch, dtype))
    x = normal(0, (7, 3), dtype)
    with jax.enable_x64(dtype == "float64"):
        rename = {("a", "b"): "parts.0"} if is_fused else {"a": "parts.0", "b": "parts.1"}
        mapping = port.match(model, Ours(), rename)
        optimizer = nnx.Optimizer(mapping.copy_weights(), optim.adam(), wrt=nnx.Param)
        with parity.watch(model, 1) as run:
            model(torch.tensor(x)).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            torch.optim.Adam(model.parameters()).step()
        first = parity.check_run(run, mapping, optimizer, step, [x]).failures[0]
    assert first.jax_at is None and "torch's clipping, which the port lacks" in first.detail, first
