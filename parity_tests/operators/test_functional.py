"""`jaxgrad.nn.functional` and `ConvTranspose` against live torch, on the samples of its operator table."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch.testing._internal.common_methods_invocations import SampleInput, op_db

import jaxgrad
from jaxgrad import port
from jaxgrad.nn import functional
from parity_tests.helpers import assert_close, normal
from parity_tests.nn.channels import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")
PREFIX = "nn.functional."
PER_OP = 60  # Some have thousands of samples, which differ in little.


def rows(names):
    for op in op_db:
        if (
            op.name.removeprefix(PREFIX) in names
            and op.name.startswith(PREFIX)
            and op.variant_test_name != "lanczos"
        ):
            torch.manual_seed(0)
            samples = list(op.sample_inputs("cpu", torch.float64))
            for i in np.random.default_rng(0).permutation(len(samples))[:PER_OP]:
                yield pytest.param(op, samples[i], id=f"{op.full_name.removeprefix(PREFIX)}-{i}")


def affine_grid_rows():
    """torch's table has no `affine_grid`, so these are its `grid_sample`s, each with a random map."""
    for row in rows(["grid_sample"]):
        x, grid = row.values[1].input, row.values[1].args[0]
        count = x.ndim - 2
        theta = torch.tensor(normal(0, (len(x), count, count + 1)))
        size = (*x.shape[:2], *grid.shape[1:-1])
        sample = SampleInput(
            theta, args=(size,), kwargs={"align_corners": row.values[1].kwargs["align_corners"]}
        )
        yield pytest.param(SimpleNamespace(name="affine_grid"), sample, id=f"affine_{row.id}")


ROWS = [*rows(functional.__all__), *affine_grid_rows()]


def test_every_function_has_samples():
    assert {row.values[0].name.removeprefix(PREFIX) for row in ROWS} == set(functional.__all__)


@pytest.mark.sampled(60)
@pytest.mark.parametrize(("op", "sample"), ROWS)
def test_values_and_gradients(op, sample):
    name, args, kwargs = op.name.removeprefix(PREFIX), sample.args, dict(sample.kwargs)
    if name == "embedding":
        for absent in ("max_norm", "norm_type", "sparse"):  # The first two change the table in place.
            kwargs.pop(absent, None)
    assert_same(name, sample.input, *args, **kwargs)


@pytest.mark.sampled(6)
@pytest.mark.parametrize(("op", "sample"), list(rows([f"conv_transpose{n}d" for n in (1, 2, 3)])))
def test_transposed_convolutions(op, sample):
    (weight, bias), x = sample.args, sample.input.detach().requires_grad_()
    options = sample.kwargs | {"bias": bias is not None}
    channels = weight.shape[0], weight.shape[1] * options.get("groups", 1), tuple(weight.shape[2:])
    theirs = getattr(torch.nn, f"ConvTranspose{weight.ndim - 2}d")(*channels, **options).double()
    ours = jaxgrad.nn.ConvTranspose(*channels, **options, param_dtype=float, rngs=nnx.Rngs(0))
    mapping = port.match(theirs, ours)
    mapping.copy_weights()
    axis, y = 1 - weight.ndim, theirs(x)
    g = normal(0, y.shape)
    y.backward(torch.tensor(g))

    def pairing(layer, x):
        y = jnp.moveaxis(layer(jnp.moveaxis(x, axis, -1)), -1, axis)
        return jnp.sum(y * g), y

    (by_layer, by_x), value = nnx.grad(pairing, argnums=(0, 1), has_aux=True)(
        ours, jnp.array(x.detach().numpy())
    )
    by_kernel = mapping.links[0].to_torch([by_layer["kernel"][...]])
    assert_close([value, by_x, by_kernel], [y, x.grad, theirs.weight.grad])
