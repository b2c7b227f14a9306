"""`round_to_dtype` on every narrow type and at random, and the manual's recipes against torchao."""

import pathlib
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import jaxgrad
import torch_ref
from parity_tests.helpers import OP, assert_close, assert_equal, normal, to_numpy, value_and_pullback
from parity_tests.torch_helpers import torch_value_and_pullback

pytestmark = pytest.mark.usefixtures("float32")
NARROW = [name for name in dir(ml_dtypes) if re.match(r"float[468]_", name)]


def values_of(dtype):
    with np.errstate(invalid="ignore"):
        found = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(np.float32)
    return np.unique(found[np.isfinite(found)])


@pytest.mark.parametrize("dtype", NARROW)
def test_every_value_and_every_tie_of_a_narrow_type(dtype):
    values = values_of(dtype)
    if values[0] >= 0:
        with pytest.raises((ValueError, TypeError), match=rf"forward.*{dtype}"):
            jaxgrad.round_to_dtype(jnp.ones(2), forward=dtype)
        return
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate(
        [values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [1e30, -np.inf]]
    )
    x = x.astype(np.float32)
    expected = x.clip(values[0], values[-1]).astype(dtype).astype(np.float32)
    assert_equal(jax.jit(lambda x: jaxgrad.round_to_dtype(x, forward=dtype))(x), expected)


def test_a_type_without_a_sign_is_refused():
    with pytest.raises(ValueError, match=r"forward is float8_e8m0fnu, which has no sign"):
        jaxgrad.round_to_dtype(jnp.ones(2), forward="float8_e8m0fnu")
    with pytest.raises(ValueError, match=r"backward is torch\.float8_e8m0fnu, which has no sign"):
        torch_ref.round_to_dtype(torch.ones(2), backward="float8_e8m0fnu")


# A number, and its two neighbours. The last of each type is beyond its range.
BETWEEN = {
    "bfloat16": [(1 + 2**-9, 1, 1 + 2**-7), (-2 + 2**-9, -2, -2 + 2**-7), (3.0, 3, 3)],
    "float16": [(2**-26, 0, 2**-24), (-2049.5, -2050, -2048), (1e6, 65504, 65504)],
    "float8_e4m3fn": [(0.3, 0.28125, 0.3125), (-(2**-11), -(2**-9), 0), (500, 448, 448)],
    "float8_e5m2": [(1.1, 1, 1.25), (-7.75, -8, -7), (-np.inf, -57344, -57344)],
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", BETWEEN)
@pytest.mark.parametrize("side", ["jax", "torch"])
def test_rounding_at_random_has_no_bias_in_either_pass(side, dtype):
    draws = 20_000
    exact, below, above = np.array(BETWEEN[dtype], np.float32).T
    x = np.tile(exact, (draws, 1))
    both = {"forward": dtype, "backward": dtype}
    if side == "jax":
        found = value_and_pullback(lambda x: jaxgrad.round_to_dtype(x, **both, key=jax.random.key(0)), x, x)
    else:
        generator = torch.Generator().manual_seed(0)
        found = torch_value_and_pullback(
            lambda x: torch_ref.round_to_dtype(x, **both, generator=generator), x, x
        )
    value, gradient = map(to_numpy, found)
    for rounded in (value, gradient):
        assert ((rounded == below) | (rounded == above)).all()
        # Four standard deviations of a fair coin.
        assert (abs(rounded.mean(0) - exact.clip(below, above)) <= 2 * (above - below) / draws**0.5).all()
    assert abs(np.corrcoef(value[:, 0], gradient[:, 0])[0, 1]) < 4 / draws**0.5


def test_each_leaf_has_its_own_noise():
    x = jnp.full(100, 1.0625)
    a, b = jaxgrad.round_to_dtype([x, x], forward="float8_e4m3fn", key=jax.random.key(0))
    assert (a != b).any()


def torchao_mxfp4(x):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32).dequantize(torch.float32)


def torchao_nvfp4(x):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())).dequantize()


def torchao_rowwise_float8(x):
    from torchao.float8 import float8_scaling_utils as scaling

    rowwise = {"scaling_granularity": scaling.ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    return scaling.hp_tensor_to_float8_dynamic(
        x, torch.float8_e4m3fn, None, **rowwise
    ).to_original_precision()


def torchao_groupwise_int4(x):
    from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer

    return IntxFakeQuantizer(IntxFakeQuantizeConfig(torch.int4, group_size=32))(x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "rowwise_float8", "groupwise_int4"])
def test_the_manuals_recipes_are_torchaos(name, is_jitted):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "low-precision.md").read_text()
    recipes = {"jax": jax, "jnp": jnp, "jaxgrad": jaxgrad}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], recipes)
    x = normal(0, (64, 256), "float32") * np.logspace(-4, 3, 64, dtype=np.float32)[:, None]
    x[5] = x[6, :32] = 0
    x[7, 3] = 1e3
    value, gradient = value_and_pullback(jax.jit(recipes[name]) if is_jitted else recipes[name], x, x)
    expected = globals()[f"torchao_{name}"](torch.tensor(x))
    # Row by row, so that one element on another level shows among the small ones too.
    assert_close(list(value), list(expected), OP["float32"])
    assert_close(gradient, x, OP["float32"])
