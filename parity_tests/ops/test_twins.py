"""jaxgrad against torch_ref, and torch_ref under torch's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxgrad
import torch_ref
from parity_tests.helpers import OP, assert_close, assert_equal, normal, value_and_pullback
from parity_tests.ops.cases import CASES, A, ids, sample
from parity_tests.torch_helpers import tensor, torch_value_and_pullback

every_case = pytest.mark.parametrize("case", CASES, ids=ids)


def test_both_packages_have_the_same_ops():
    assert set(torch_ref.ops.__all__) == {*jaxgrad.ops.__all__, "multi_tensor_scale_into"}


@pytest.mark.sampled(76)
@pytest.mark.parametrize(
    ("case", "dtype"), [(c, d) for c in CASES for d in OP if c.complex or "complex" not in d], ids=ids
)
def test_values_and_gradients(case, dtype):
    x = sample(dtype)
    g = normal(1, case.call(torch_ref, tensor(x), A).shape, "float64" if case.op == "safe_norm" else dtype)

    def twin(x):
        if case.op == "map_gradient" and x.is_complex():  # Its function sees each framework's own cotangent.
            return torch_ref.map_gradient(x, lambda g: (g.conj() * g.conj() * A).conj())
        return case.call(torch_ref, x, A)

    expected = torch_value_and_pullback(twin, x, g)
    with jax.enable_x64(dtype in ("float64", "complex128")):
        actual = jax.jit(lambda x: value_and_pullback(lambda x: case.call(jaxgrad, x, A), x, g))(x)
    assert [a.dtype.name for a in actual] == [str(e.dtype).removeprefix("torch.") for e in expected]
    assert_close(actual, expected, OP[dtype])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", [c for c in CASES if c.op != "safe_sqrt"], ids=ids)
def test_eagerly_under_strict_promotion(case, strict):
    x, a = sample("float32"), np.float32(A)
    g = normal(1, case.call(torch_ref, tensor(x), A).shape, "float32")
    actual = value_and_pullback(lambda x: case.call(jaxgrad, x, jnp.asarray(a)), x, g)
    assert_close(
        actual, torch_value_and_pullback(lambda x: case.call(torch_ref, x, tensor(a)), x, g), OP["float32"]
    )


@pytest.mark.sampled(4)
@every_case
def test_second_derivatives(case):
    """Also by `a`, where that may be differentiated, and also inside scan and remat."""
    x, v = sample(), normal(1, (4, 6))
    x[0, :3] += 0.25 * (case.op == "soft_round_inverse")
    by_a = case.op not in ("clip", "lower_bound", "upper_bound", "map_gradient", "clip_gradient")
    tx, ta = tensor(x, True), tensor(A, by_a)
    (grad,) = torch.autograd.grad((case.call(torch_ref, tx, ta) ** 3 + tx**2).sum(), tx, create_graph=True)
    expected = torch.autograd.grad((grad * tensor(v)).sum(), (tx, ta)[: 1 + by_a], materialize_grads=True)

    def plain(x, a):
        return jnp.sum(case.call(jaxgrad, x, a) ** 3 + x**2)

    def scanned(x, a):
        return jax.lax.map(lambda x: jax.checkpoint(plain)(x, a), x[None]).sum()

    for loss in (plain, scanned):
        second = jax.grad(lambda x, a, loss=loss: jnp.sum(jax.grad(loss)(x, a) * v), tuple(range(1 + by_a)))
        assert_close(jax.jit(second)(x, A), expected)


@pytest.mark.sampled(6)
@every_case
def test_property_any_input_and_cotangent(case):
    both = jax.jit(lambda x, g, a: value_and_pullback(lambda x: case.call(jaxgrad, x, a), x, g))
    shape = case.call(torch_ref, torch.ones(6), A).shape
    # Eighths, so that ties, kinks and exact zeros are common.
    eighths = st.integers(-32, 32).map(lambda n: n / 8)

    @given(
        arrays(float, 6, elements=eighths),
        arrays(float, shape, elements=eighths),
        st.sampled_from([0.25, 0.5, 2.0]),
    )
    def check(x, g, a):
        expected = torch_value_and_pullback(lambda x: case.call(torch_ref, x, a), x, g)
        # With a 1 beside them, since here a whole result can cancel to rounding noise.
        assert_close([np.append(r, 1) for r in both(x, g, a)], [np.append(e.detach(), 1) for e in expected])

    check()


@every_case
def test_torch_func_fx_and_inplace(case):
    x, scales = tensor(sample()), tensor([A, 2.0])

    def loss(x, a):
        return (case.call(torch_ref, x, a).relu_() * 2 - 1).square().sum()

    def grad(fn, a):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(fn(leaf, a), leaf)[0]

    expected = torch.stack([grad(loss, a) for a in scales])
    assert_close(torch.func.vmap(torch.func.grad(loss), (None, 0))(x, scales), expected)
    if case.op != "map_gradient" and (case.linear or case.reads_a):
        shared = torch.func.grad(lambda x: torch.func.vmap(loss, (None, 0))(x, scales).sum())(x)
        assert_close(shared, expected.sum(0))
    if case.op not in ("map_gradient", "stochastic_round", "residual_split") and case.variant != "callable":
        traced = torch.fx.symbolic_trace(lambda x, a: loss(x, a))
        assert_equal(grad(traced, scales[0]), expected[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.versions
def test_torch_compile():
    def everything(x):
        return [case.call(torch_ref, x, A) for case in CASES if case.op != "stochastic_round"] + [
            torch_ref.stochastic_round(x, noise=torch.full_like(x, 0.3))
        ]

    def results(fn):
        x = tensor(sample(), True)
        ys = fn(x)
        return ys, torch.autograd.grad(ys, x, [tensor(normal(i, y.shape)) for i, y in enumerate(ys)])

    assert_close(results(torch.compile(everything, backend="aot_eager", fullgraph=True)), results(everything))


@pytest.mark.parametrize("op", ["scaled_gradient", "reverse_gradient", "scale_bwd", "scale_fwd"])
def test_a_complex_scale_moves_parameters_alike(op):
    x, g = normal(0, 3, "complex128"), normal(1, 3, "complex128")
    actual = value_and_pullback(lambda x: getattr(jaxgrad, op)(x, 1 + 2j), x, g)
    assert_close(actual, torch_value_and_pullback(lambda x: getattr(torch_ref, op)(x, 1 + 2j), x, g))


@pytest.mark.parametrize("scale", [0.7, 0.7 - 2j])
def test_multi_tensor_scale_has_the_true_complex_gradient(scale):
    x, g = normal(0, 3, "complex128"), normal(1, 3, "complex128")
    for fn in (lambda x, s: x * s, lambda x, s: torch_ref.multi_tensor_scale([x], s)[0]):
        leaves = tensor(x, True), tensor(scale, True)
        expected = torch.autograd.grad(fn(*leaves), leaves, tensor(g).conj())
        assert_close(jax.vjp(jaxgrad.multi_tensor_scale, x, scale)[1](g), [e.conj() for e in expected])


def test_multi_tensor_scale_into():
    a, b, n = torch.tensor([1.0]), torch.tensor([2.0]), torch.tensor([3, -3, 1])
    torch_ref.multi_tensor_scale_into([], [], 2.0)
    torch_ref.multi_tensor_scale_into([a, b, n], [b, a, n], 0.5)
    assert (a.item(), b.item(), n.tolist()) == (1.0, 0.5, [1, -1, 0])
    for dst, message in [
        ([b], "dst has 1"),
        ([b, n], r"dst\[1\] has shape"),
        ([b, a.double()], r"dst\[1\] is"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            torch_ref.multi_tensor_scale_into([a, a], dst, 3.0)
    assert b.item() == 0.5


def test_torch_stochastic_round_is_unbiased_and_seeded():
    draws = [
        torch_ref.stochastic_round(torch.full((40_000,), -1.25), torch.Generator().manual_seed(0))
        for _ in "ab"
    ]
    assert_equal(*draws)
    assert abs(draws[0].mean() + 1.25) < 0.01
