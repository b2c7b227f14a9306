"""Layers under torch's weight and spectral norm, against hand-written ones in JAX."""

import contextlib
import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

from jaxgrad import port
from parity_tests.helpers import TRAJECTORY, assert_close, normal
from parity_tests.sampling import pairwise
from parity_tests.torch_helpers import tensor

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
WEIGHT_NORMS = {"hook": nn.utils.weight_norm, "parametrization": nn.utils.parametrizations.weight_norm}
SPECTRAL_NORMS = {"hook": nn.utils.spectral_norm, "parametrization": nn.utils.parametrizations.spectral_norm}
LAYERS = {
    "linear": lambda: nn.Linear(4, 6),
    "square": lambda: nn.Linear(4, 4),
    "conv": lambda: nn.Conv1d(4, 6, 5),
    "transposed": lambda: nn.ConvTranspose1d(4, 6, 5),
}


def in_flax(kind, x):
    """Rearrange a weight, or what broadcasts against it, as Flax has its kernels."""
    return x.transpose(2, 0, 1)[::-1] if kind == "transposed" else x.T


def applied(kind, kernel, x):
    """What the layer computes from a kernel in Flax's layout, with the channels last."""
    if kernel.ndim == 2:
        return x @ kernel
    padding = [(4, 4)] if kind == "transposed" else "VALID"
    return jax.lax.conv_general_dilated(x, kernel, (1,), padding, dimension_numbers=("NWC", "WIO", "NWC"))


class WeightNormed(nnx.Module):
    """`style` is "torch" or "flax" for the layout, or "flat" for Flax's with a magnitude of one axis."""

    def __init__(self, kind, dim, style, names):
        self.kind, self.style, self.names = kind, style, names
        direction = np.ones(LAYERS[kind]().weight.shape)
        magnitude = np.ones([n if axis == dim else 1 for axis, n in enumerate(direction.shape)])
        self.broadcast = in_flax(kind, magnitude).shape
        if style != "torch":
            direction, magnitude = in_flax(kind, direction), in_flax(kind, magnitude)
        if dim is None or style == "flat":
            magnitude = magnitude.squeeze()
        for name, value in zip(names, (magnitude, direction), strict=True):
            setattr(self, name, nnx.Param(jnp.asarray(value)))
        self.bias = nnx.Param(jnp.zeros(len(LAYERS[kind]().bias)))

    def __call__(self, x):
        g, v = (getattr(self, name)[...] for name in self.names)
        if self.style == "torch":
            g, v = in_flax(self.kind, g) if g.ndim else g, in_flax(self.kind, v)
        axes = tuple(axis for axis, n in enumerate(self.broadcast) if n == 1)
        kernel = g.reshape(self.broadcast) * v / jnp.sqrt(jnp.sum(v**2, axes, keepdims=True))
        return applied(self.kind, kernel, x) + self.bias


def matched_as_advised(model, net):
    """Paste what each error ends with, and return the mapping with the arguments that it took."""
    arguments = {}
    for _ in range(3):
        try:
            return port.match(model, net, **arguments), arguments
        except port.MatchError as error:
            assert error.advice, error
            arguments |= eval("dict({}\n)".format("\n".join(error.advice)))
    raise AssertionError(arguments)


def in_torch(layer, x):
    x = tensor(x)
    return layer(x) if isinstance(layer, nn.Linear) else layer(x.mT).mT


def rows():
    every = []
    for kind in LAYERS:
        for dim in (0, 1, None) if kind in ("linear", "square") else (0, 1, 2, None):
            for form in WEIGHT_NORMS:
                for style in ("torch", "flax", "flat"):
                    for names in ("weight_g weight_v", "scale kernel", "gain direction"):
                        every.append({"kind": kind, "dim": dim, "form": form, "style": style, "names": names})
    # A kernel has Flax's layout. Where shapes cannot tell, that is also the first guess.
    every = [row for row in every if row["style"] != "torch" or "kernel" not in row["names"]]
    every = [
        row
        for row in every
        if (row["kind"], row["style"]) != ("square", "torch")
        or (row["dim"] is not None and "gain" not in row["names"])
    ]
    return [tuple(row.values()) for row in pairwise(every)]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("kind", "dim", "form", "style", "names"), rows())
def test_a_hand_written_weight_norm_is_resumed_and_handed_back(kind, dim, form, style, names):
    x = normal(0, (2, 7, 4))

    def trained(steps):
        torch.manual_seed(0)
        model = nn.ModuleDict({"layer": WEIGHT_NORMS[form](LAYERS[kind]().double(), dim=dim)})
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            in_torch(model.layer, x).sin().sum().backward()
            optimizer.step()
        return model, optimizer

    model, torch_optimizer = trained(2)
    net = nnx.Dict(layer=WeightNormed(kind, dim, style, tuple(names.split())))
    mapping, arguments = matched_as_advised(model, net)
    assert ("rename" in arguments) == ("gain" in names)
    assert kind == "square" or "layouts" not in arguments
    optimizer = port.resume(mapping, torch_optimizer)
    step = nnx.jit(lambda net, opt: opt.update(net, nnx.grad(lambda m: jnp.sin(m.layer(x)).sum())(net)))
    step(net, optimizer)
    port.hand_back(mapping, optimizer, torch_optimizer)
    expected, expected_optimizer = trained(3)
    assert_close(model.state_dict(), expected.state_dict(), TRAJECTORY["float64"])
    assert_close(torch_optimizer.state_dict()["state"], expected_optimizer.state_dict()["state"], 1e-9)


@pytest.mark.parametrize("names", ["weight_g weight_v", "scale kernel", "gain kernel", "gain direction"])
def test_layers_of_other_names_get_a_rename(names):
    norm = WEIGHT_NORMS["parametrization"]
    model = nn.Sequential(norm(LAYERS["conv"]()), nn.ReLU(), norm(LAYERS["linear"](), dim=1)).double()
    layer = functools.partial(WeightNormed, style="flax", names=tuple(names.split()))
    net = nnx.Dict(first=layer("conv", 0), second=layer("linear", 1))
    matched_as_advised(model, net)[0].copy_weights()
    x = normal(0, (2, 7, 4))
    assert_close([net.first(x), net.second(x)], [in_torch(model[0], x), in_torch(model[2], x)], 1e-12)


def test_a_square_direction_whose_magnitude_shows_no_layout_is_asked_about():
    model = WEIGHT_NORMS["hook"](LAYERS["square"]().double(), dim=None)
    net, x = WeightNormed("square", None, "torch", ("weight_g", "weight_v")), normal(0, (2, 4))
    with pytest.raises(port.MatchError, match="'weight_v': 'transpose',  # A guess: 'same'"):
        port.match(model, net)
    assert_close(port.match(model, net, layouts={"weight_v": "same"}).copy_weights()(x), in_torch(model, x))


class SpectralNormed(nnx.Module):
    """In Flax's layout, and in eval mode."""

    def __init__(self, kind, names):
        self.kind, self.names = kind, names
        kernel = jnp.ones(in_flax(kind, np.ones(LAYERS[kind]().weight.shape)).shape)
        setattr(self, names[0], nnx.Param(kernel))
        setattr(self, names[1], nnx.BatchStat(jnp.ones(kernel.shape[-1])))
        setattr(self, names[2], nnx.BatchStat(jnp.ones(kernel[..., 0].size)))
        self.bias = nnx.Param(jnp.zeros(kernel.shape[-1]))

    def __call__(self, x):
        kernel, u, v = (getattr(self, name)[...] for name in self.names)
        return applied(self.kind, kernel / (v @ kernel.reshape(len(v), -1) @ u), x) + self.bias


@pytest.mark.sampled(1)
@pytest.mark.parametrize("names", ["weight_orig weight_u weight_v", "kernel u v", "raw left right"])
@pytest.mark.parametrize("form", SPECTRAL_NORMS)
@pytest.mark.parametrize("kind", ["linear", "conv", "transposed"])
def test_a_hand_written_spectral_norm_is_resumed_and_handed_back(kind, form, names):
    x = normal(0, (2, 7, 4))

    def trained(steps):
        torch.manual_seed(0)
        model = nn.ModuleDict({"layer": SPECTRAL_NORMS[form](LAYERS[kind]().double())})
        in_torch(model.layer, x)  # One power iteration, as in training.
        optimizer = torch.optim.Adam(model.eval().parameters(), 0.01)
        for _ in range(steps):
            optimizer.zero_grad()
            in_torch(model.layer, x).sin().sum().backward()
            optimizer.step()
        return model, optimizer

    model, torch_optimizer = trained(1)
    net = nnx.Dict(layer=SpectralNormed(kind, tuple(names.split())))
    mapping, _ = matched_as_advised(model, net)
    optimizer = port.resume(mapping, torch_optimizer)
    optimizer.update(net, nnx.grad(lambda net: jnp.sin(net.layer(x)).sum())(net))
    port.hand_back(mapping, optimizer, torch_optimizer)
    assert_close(model.state_dict(), trained(2)[0].state_dict(), TRAJECTORY["float64"])


def test_flaxs_weight_norm_is_loaded_and_its_refusal_says_what_to_write():
    model = WEIGHT_NORMS["parametrization"](nn.Linear(4, 6))
    net = nnx.WeightNorm(nnx.Linear(4, 6, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    mapping = port.match(model, net)
    if all(isinstance(scale, nnx.Param) for scale in net.scales.values()):  # As in Flax 0.12.12.
        expectation = contextlib.nullcontext()
    else:
        expectation = pytest.raises(ValueError, match=r"WeightNorm does not train.*weight_g and weight_v")
    with expectation:
        port.resume(mapping, torch.optim.Adam(model.parameters()))
    frozen = copy.deepcopy(model)
    frozen.parametrizations.weight.original0.requires_grad_(False)
    port.resume(port.match(frozen, net), torch.optim.Adam(frozen.parameters()))


def test_a_magnitude_without_a_counterpart_is_not_to_be_ignored():
    model = WEIGHT_NORMS["parametrization"](nn.Linear(4, 6))
    with pytest.raises(port.MatchError, match=r"original0 .* do not ignore it"):
        port.match(model, {"kernel": np.zeros((4, 6)), "bias": np.zeros(6)})
