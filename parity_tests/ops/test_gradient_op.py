"""Ops of the user's own have the guarantees of ours. The oracle is a plain `torch.autograd.Function`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import checkify

import jaxgrad
import torch_ref
from parity_tests.helpers import assert_close, assert_equal, mesh, normal
from parity_tests.torch_helpers import tensor

OURS = jaxgrad.gradient_op(lambda x, top: jnp.round(x), lambda g, x, top: jnp.minimum(g * jnp.cos(x), top))
TWIN = torch_ref.gradient_op(lambda x, top: x.round(), lambda g, x, top: (g * x.cos()).clamp(max=top))
X, TOPS = normal(0, 4) * 2, np.array([0.3, 2.0, -0.5, 0.9])


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, top):
        ctx.save_for_backward(x)
        ctx.top = top
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return (g * ctx.saved_tensors[0].cos()).clamp(max=ctx.top), None


def torch_derivatives(op, top=1.5):
    x = tensor(X, True)
    (first,) = torch.autograd.grad((op(x * 1, top) ** 2 * x).sum(), x, create_graph=True)
    return first, torch.autograd.grad(first.square().sum(), x)[0]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x, top: jax.lax.map(lambda x: f(x, top), x),
        lambda f: jax.vmap(f, (0, None)),
        lambda f: lambda x, top: checkify.checkify(f)(x, top)[1],
    ],
    ids=["plain", "jit", "remat", "scan", "vmap", "checkify"],
)
def test_first_and_second_derivatives(wrap):
    first = jax.grad(lambda x: (wrap(OURS)(x, 1.5) ** 2 * x).sum())
    expected = torch_derivatives(Plain.apply)
    assert_close((first(X), jax.grad(lambda x: (first(x) ** 2).sum())(X)), expected)
    assert_close(torch_derivatives(TWIN), expected)


def test_each_lane_gets_the_rule_before_the_sum():
    expected = np.minimum(np.cos(0.2), TOPS).sum()
    assert_close(jax.grad(lambda x: jax.vmap(OURS, (None, 0))(x, TOPS).sum())(0.2), expected)
    lanes = jax.shard_map(
        lambda x, top: OURS(x, top[0])[None],
        mesh=mesh(),
        in_specs=(jax.P(), jax.P("d")),
        out_specs=jax.P("d"),
    )
    assert_close(jax.jit(jax.grad(lambda x: lanes(x, TOPS).sum()))(0.2), expected)
    tops = tensor(TOPS)
    twin = torch.func.grad(lambda x: torch.vmap(TWIN, (None, 0))(x, tops).sum())
    assert_close(twin(tensor(0.2)), expected)


def test_pytrees_dtypes_and_other_shapes():
    tree = {"half": jnp.full(2, 0.6, jnp.bfloat16), "count": jnp.arange(2)}
    grads = jax.grad(lambda t: OURS(t, jnp.float64(0.5))["half"].sum(), allow_int=True)(tree)
    assert grads["half"].dtype == jnp.bfloat16 and grads["half"].tolist() == [0.5, 0.5]
    assert OURS(tree, 1.0)["count"].tolist() == [0, 1]
    count = jaxgrad.gradient_op(lambda x, how: getattr(x > 0, how)(), lambda g, x, how: g * x)
    assert_equal(jax.value_and_grad(count)(X, "sum"), (np.array((X > 0).sum()), X))


@pytest.mark.slow
@pytest.mark.versions
def test_the_twin_under_compile_fx_and_an_in_place_operation():
    def fn(x):
        return TWIN(x, 0.5).mul_(2).sum()

    for form in (fn, torch.compile(fn, backend="aot_eager", fullgraph=True), torch.fx.symbolic_trace(fn)):
        x = tensor(X, True)
        assert_close(torch.autograd.grad(form(x), x)[0], np.minimum(2 * np.cos(X), 0.5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jax.grad(OURS, 1)(1.0, 2.0), None),
        (
            lambda: jax.grad(lambda s: jaxgrad.gradient_op(lambda x: x * s, lambda g, x: g)(1.0))(2.0),
            "closes over",
        ),
        (lambda: jaxgrad.gradient_op(abs, lambda g, x: g.sum())({"w": X}), r"shape \(4,\) for x\['w'\]"),
        (lambda: jaxgrad.gradient_op(lambda x: (x, x), abs)(X), "one array"),
        (lambda: jaxgrad.gradient_op(abs, None), "backward must be"),
        (lambda: jax.jvp(lambda x: OURS(x, 1.0), (1.0,), (1.0,)), "forward-mode"),
        (lambda: TWIN(tensor(X), tensor(1.0, True)), "requires a gradient"),
        (lambda: torch_ref.gradient_op(abs, lambda g, x: g.sum())(tensor(X, True)).sum().backward(), "shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message or "stop_gradient"):
        call()


def test_where_a_rule_meets_an_unused_carry_of_scan():
    """JAX fills the cotangent of a last carry with zeros, and torch skips it. docs/ops.md says what to do."""

    def total(x, keep):
        def step(carry, _):
            return jaxgrad.scaled_gradient_ext(carry, shift=1.0), carry

        if keep:
            return jax.lax.scan(step, x, length=2)[1].sum()
        last, earlier = jax.lax.scan(step, x, length=1)
        return earlier.sum() + last

    x = tensor(1.0, True)
    assert torch.autograd.grad(x + torch_ref.scaled_gradient_ext(x, shift=1.0), x)[0] == 3
    assert (jax.grad(total)(1.0, True), jax.grad(total)(1.0, False)) == (4, 3)


@pytest.mark.versions
def test_slopes_at_kinks_do_not_depend_on_torchs_version():
    for name in ("soft_round", "soft_round_inverse"):
        alpha, fn = tensor(1.0, True), getattr(jaxgrad, name)
        slope = torch.autograd.grad(getattr(torch_ref, name)(tensor(0.3), alpha), alpha)[0]
        assert_close(slope, (fn(0.3, 1 + 1e-6) - fn(0.3, 1 - 1e-6)) / 2e-6, 1e-6)
    x = tensor(1.0, True)
    (g,) = torch.autograd.grad(torch_ref.clip_gradient(x, -1.0, 1.0) ** 2 / 2, x, create_graph=True)
    assert torch.autograd.grad(g, x)[0] == 1
