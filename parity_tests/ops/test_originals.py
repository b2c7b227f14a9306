"""Both packages against the original packages and torch's own operators, and torch_ref by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import unit_scaling.functional
import unit_scaling.scale
from returnn.torch.util import scaled_gradient as returnn

import jaxgrad
import torch_ref
from parity_tests.helpers import OP, assert_close, assert_equal, normal, value_and_pullback
from parity_tests.ops.by_hand import BAD, CLOSE, EXACT, check_integers
from parity_tests.torch_helpers import tensor, torch_value_and_pullback


def _residual_block(m, x):
    residual, skip = m.residual_split(x, 0.3)
    return m.residual_add(-2 * residual, skip, 0.3)


# name: (the original, a call, whether every bit agrees in half precision)
ORIGINALS = {
    "scaled_gradient": (returnn, lambda m, x: m.scaled_gradient(x, -0.3), True),
    "shift": (returnn, lambda m, x: m.scaled_gradient_ext(x, scale=0.3, shift=0.01), True),
    "axis": (
        returnn,
        lambda m, x: m.scaled_gradient_ext(x, scale=0.3, shift=0.01, scale_shift_by_sum_over_axis=1),
        True,
    ),
    "scale_fwd": (unit_scaling.scale, lambda m, x: m.scale_fwd(x, 0.3), True),
    "scale_bwd": (unit_scaling.scale, lambda m, x: m.scale_bwd(x, 0.3), True),
    "residual": (unit_scaling.functional, _residual_block, False),
}


@pytest.mark.sampled(18)
@pytest.mark.parametrize("dtype", OP)
@pytest.mark.parametrize("name", ORIGINALS)
def test_against_the_original(name, dtype):
    original, call, exact = ORIGINALS[name]
    x, g = normal(0, (40, 5), dtype), normal(1, (40, 5), dtype)
    expected = torch_value_and_pullback(lambda x: call(original, x), x, g)
    tolerance = 0 if exact and dtype.endswith("16") else OP[dtype]
    assert_close(torch_value_and_pullback(lambda x: call(torch_ref, x), x, g), expected, tolerance)
    both = jax.jit(lambda x, g: value_and_pullback(lambda x: call(jaxgrad, x), x, g))
    assert_close(both(x, g), expected, tolerance)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ORIGINALS)
def test_double_backward_against_the_original(name):
    original, call, _ = ORIGINALS[name]
    x = normal(0, (3, 4))
    x[0, 0] = 0  # A zero cotangent, where the slopes of abs differ.
    leaf = tensor(x, True)
    (grad,) = torch.autograd.grad(call(original, leaf).square().sum(), leaf, create_graph=True)
    actual = jax.grad(lambda x: jax.grad(lambda x: jnp.square(call(jaxgrad, x)).sum())(x).sum())(x)
    assert_close(actual, torch.autograd.grad(grad.sum(), leaf)[0])


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_fake_quantize_against_torch(axis, learnable):
    x, g = 2 * normal(0, (3, 3, 40), "float32"), normal(1, (3, 3, 40), "float32")
    x[..., :12] = np.arange(-6, 6) / 2 + 0.25  # Ties.
    count = 1 if axis is None else 3
    scale, zero = np.float32([0.5, 0.13, 0.3][:count]), np.float32([1, 2.2 if learnable else 2, -1][:count])

    def native(x, scale, zero):
        if learnable and axis is None:
            return torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero, -2, 5, 0.7)
        if learnable:
            return torch._fake_quantize_learnable_per_channel_affine(x, scale, zero, axis, -2, 5, 0.7)
        if axis is None:
            return torch.fake_quantize_per_tensor_affine(x, scale.item(), int(zero.item()), -2, 5)
        return torch.fake_quantize_per_channel_affine(x, scale.detach(), zero.int(), axis, -2, 5)

    def ours(m):
        return lambda *args: m.fake_quantize(*args, -2, 5, axis=axis, learnable=learnable, grad_factor=0.7)

    def in_torch(fn):
        leaves = [tensor(a, True) for a in (x, scale, zero)]
        y = fn(*leaves)
        return y, torch.autograd.grad(y, leaves, tensor(g), materialize_grads=True)

    value, pullback = jax.vjp(jax.jit(ours(jaxgrad)), x, scale, zero)
    expected = in_torch(native)
    for actual in ((value, pullback(g)), in_torch(ours(torch_ref))):
        assert_equal((actual[0], actual[1][0]), (expected[0], expected[1][0]))
        assert_close(actual[1], expected[1], OP["float32"])


@pytest.mark.parametrize("source", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float16", "bfloat16"])
def test_round_to_dtype_against_casts(name, source):
    dtype = getattr(torch, name)
    grid = np.arange(-4096, 4096) / 2048
    x = np.concatenate([normal(0, 4000) * 10.0 ** np.linspace(-9, 1.3, 4000), grid]).astype(jnp.dtype(source))
    # The ops round through float32 on every version. torch 2.16's own cast from float64 does not.
    expected = (tensor(x).float().to(dtype).to(tensor(x).dtype),) * 2
    both = jax.jit(
        lambda x: value_and_pullback(lambda x: jaxgrad.round_to_dtype(x, forward=name, backward=name), x, x)
    )
    assert_equal(both(x), expected)
    assert_equal(
        torch_value_and_pullback(lambda x: torch_ref.round_to_dtype(x, forward=dtype, backward=dtype), x, x),
        expected,
    )


@pytest.mark.parametrize("name", EXACT | CLOSE)
def test_torch_ref_by_hand(name):
    call, dtype, x, g, value, gradient = (EXACT | CLOSE)[name]
    x, g = (np.array(v, float).astype(jnp.dtype(dtype)) for v in (x, g))
    actual = torch_value_and_pullback(lambda x: call(torch_ref, x, torch.tensor), x, g)
    assert_close(actual, (np.array(value, float), np.array(gradient, float)), OP[dtype] * (name in CLOSE))


@pytest.mark.parametrize(("call", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_torch_ref_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch_ref, torch.ones(2, 3), torch.tensor)


def test_torch_ref_integers():
    check_integers(torch_ref, torch.tensor)


@pytest.mark.parametrize(
    "op", [torch_ref.lower_bound, torch_ref.upper_bound, lambda x, b: torch_ref.clip(x, None, b)]
)
def test_torch_ref_refuses_a_differentiated_bound(op):
    with pytest.raises(ValueError, match="detach"):
        op(torch.ones(2), torch.zeros((), requires_grad=True))
