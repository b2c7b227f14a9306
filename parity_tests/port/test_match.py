"""Layouts by layer type, checked by what the layers compute, and what `match` refuses."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn

from jaxgrad import port
from parity_tests.helpers import OP, assert_close, assert_equal, mesh, normal
from parity_tests.port import cnn
from parity_tests.torch_helpers import tensor


def made():
    return {"param_dtype": jnp.float64, "rngs": nnx.Rngs(0)}


def randomised(layer):
    with torch.no_grad():
        for i, x in enumerate(layer.double().state_dict().values()):
            x.copy_(tensor(np.abs(normal(i, x.shape)) + 0.1))
    return layer.eval()


# Square wherever a wrong layout could hide. torch, NNX, the shape of torch's input.
LAYERS = {
    "linear": (lambda: nn.Linear(4, 4), lambda: nnx.Linear(4, 4, **made()), (2, 4)),
    "conv1d": (lambda: nn.Conv1d(3, 3, 3), lambda: nnx.Conv(3, 3, 3, padding=0, **made()), (2, 3, 5)),
    "conv2d": (lambda: nn.Conv2d(3, 3, 3), lambda: nnx.Conv(3, 3, (3, 3), padding=0, **made()), (2, 3, 5, 4)),
    "conv3d": (
        lambda: nn.Conv3d(2, 2, 2),
        lambda: nnx.Conv(2, 2, (2, 2, 2), padding=0, **made()),
        (1, 2, 3, 4, 5),
    ),
    "grouped": (
        lambda: nn.Conv2d(4, 6, 2, groups=2),
        lambda: nnx.Conv(4, 6, (2, 2), padding=0, feature_group_count=2, **made()),
        (2, 4, 3, 3),
    ),
    **{
        f"transposed-{flag}": (
            lambda: nn.ConvTranspose2d(3, 3, 3, 2),
            lambda flag=flag: nnx.ConvTranspose(
                3, 3, (3, 3), 2, padding="VALID", transpose_kernel=flag, **made()
            ),
            (2, 3, 4, 3),
        )
        for flag in (False, True)
    },
    "transposed-grouped": (
        lambda: nn.ConvTranspose1d(4, 6, 3, 2, groups=2),
        lambda: nnx.Conv(4, 6, 3, padding=2, input_dilation=2, feature_group_count=2, **made()),
        (2, 4, 5),
    ),
    "layer-norm": (lambda: nn.LayerNorm(4), lambda: nnx.LayerNorm(4, epsilon=1e-5, **made()), (2, 4)),
    "rms-norm": (lambda: nn.RMSNorm(4, 1e-6), lambda: nnx.RMSNorm(4, **made()), (2, 4)),
    "group-norm": (
        lambda: nn.GroupNorm(2, 4),
        lambda: nnx.GroupNorm(4, 2, epsilon=1e-5, **made()),
        (2, 4, 3),
    ),
    "instance-norm": (
        lambda: nn.InstanceNorm1d(4, affine=True),
        lambda: nnx.InstanceNorm(4, epsilon=1e-5, **made()),
        (2, 4, 3),
    ),
    "batch-norm": (
        lambda: nn.BatchNorm1d(4),
        lambda: nnx.BatchNorm(4, use_running_average=True, **made()),
        (2, 4, 3),
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", LAYERS)
def test_layers_compute_the_same_and_come_back(name):
    make, make_twin, shape = LAYERS[name]
    layer, x = randomised(make()), normal(9, shape)
    twin = port.match(layer, make_twin()).copy_weights()
    # nnx.BatchNorm keeps its statistics in float32.
    tolerance = OP["float32" if name == "batch-norm" else "float64"]
    assert_close(jnp.moveaxis(twin(np.moveaxis(x, 1, -1)), -1, 1), layer(tensor(x)), tolerance)
    if name != "batch-norm":
        assert_equal(
            port.match(make().double(), twin).copy_weights_to_torch().state_dict(), layer.state_dict()
        )


@pytest.mark.parametrize("kdim", [4, 6])
def test_attention(kdim):
    layer = randomised(nn.MultiheadAttention(4, 2, kdim=kdim, vdim=kdim, batch_first=True))
    twin = port.match(
        layer, nnx.MultiHeadAttention(2, 4, in_kv_features=kdim, decode=False, **made())
    ).copy_weights()
    q, kv = normal(0, (2, 3, 4)) / 4, normal(1, (2, 5, kdim)) / 4
    assert_close(
        twin(q, kv), layer(tensor(q), tensor(kv), tensor(kv))[0], OP["float32"]
    )  # Flax's softmax is float32.
    expected = copy.deepcopy(layer.state_dict())
    nn.init.zeros_(layer.out_proj.weight)
    assert_equal(port.match(layer, twin).copy_weights_to_torch().state_dict(), expected)


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(2))
        self.head, self.table = nn.Linear(4, 4, bias=False), nn.Embedding(4, 4)
        self.head.weight, self.offset = self.table.weight, nn.Parameter(torch.randn(4, 4))
        self.register_buffer("cache", torch.ones(2), persistent=False)


class TiedTwin(nnx.Module):
    def __init__(self):
        self.h = nnx.List([nnx.Dict(dense=nnx.Linear(4, 4, rngs=nnx.Rngs(0))) for _ in range(2)])
        self.table, self.shift = nnx.Embed(4, 4, rngs=nnx.Rngs(0)), nnx.Param(jnp.zeros((4, 4)))


RENAME = {"blocks.*.0": "h.*.dense", "offset": "shift"}


def test_ties_wildcards_bare_parameters_and_an_abstract_model():
    model = TiedModel()
    mapping = port.match(model, nnx.eval_shape(TiedTwin), RENAME)
    twin = mapping.copy_weights()
    assert_equal(
        [twin.table.embedding, twin.shift, twin.h[1].dense.kernel],
        [model.table.weight, model.offset, model.blocks[1][0].weight.T],
    )
    assert "table.weight = head.weight" in repr(mapping)
    nn.init.zeros_(model.offset)
    assert twin.shift[...].all()  # No memory is shared.


def test_bfloat16_and_sharding_survive():
    layer, twin = nn.Linear(4, 4).bfloat16(), nnx.Linear(4, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    sharding = NamedSharding(mesh(), P("d"))
    twin.kernel.set_value(jax.device_put(twin.kernel[...], sharding))
    port.match(layer, twin).copy_weights()
    assert (twin.kernel[...].dtype, twin.kernel[...].sharding) == (jnp.bfloat16, sharding)
    assert_equal(port.match(nn.Linear(4, 4).bfloat16(), twin).copy_weights_to_torch().weight, layer.weight)


def test_a_square_transposed_convolution_in_linen_is_not_guessed():
    layer, x = randomised(nn.ConvTranspose1d(2, 2, 3)), normal(0, (1, 5, 2))
    module = linen.ConvTranspose(2, (3,), padding="VALID", param_dtype=float)
    variables = module.init(jax.random.key(0), x)
    with pytest.raises(port.MatchError, match="layouts="):
        port.match(layer, variables)
    variables = port.match(layer, variables, layouts={"weight": "flipped_conv"}).copy_weights()
    assert_close(module.apply(variables, x), layer(tensor(x).mT).mT)


def test_everything_unmatched_is_listed_at_once_with_suggestions():
    twin = cnn.FlaxCNN("float64", "tie")
    twin.head = nnx.Linear(12, 11, **made())
    with pytest.raises(port.MatchError) as raised:
        port.match(cnn.TorchCNN(), twin, {"features.1": "bn", "typo": "conv"})
    for expected in (
        "features.0.weight of shape (4, 1, 3, 3) has no counterpart in Flax",
        "candidates of that size: conv.kernel",
        "Flax's conv.bias",
        "the tie would be lost",
        "head.kernel has shape (12, 11)",
        "rename has 'typo'",
    ):
        assert expected in str(raised.value)


class Unknown(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Unknown(), {}, "do not say how it is laid out"),
        (Unknown(), {"layouts": {"weight": lambda w: w * 2}}, "only rearrange"),
        (Unknown(), {"layouts": {"weight": "flip"}}, "must be a function or one of"),
        (nn.Linear(4, 4), {"layouts": {"kernel": "same"}}, "layouts has 'kernel'"),
        (nn.Linear(4, 4, bias=False), {}, "Flax's bias"),
        (nn.Linear(4, 4, dtype=torch.complex64), {}, "complex64"),
        (nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), {"rename": {"0": "", "1": ""}}, "both map to"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(port.MatchError, match=message):
        port.match(model, nnx.Linear(4, 4, rngs=nnx.Rngs(0)), **options)


def test_ignore_and_explicit_layouts():
    model = Unknown()
    mapping = port.match(
        model,
        nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)),
        layouts={"weight": "transpose"},
        ignore=["bias"],
    )
    assert_equal(mapping.copy_weights().kernel[...], model.weight.T)
    assert mapping.ignored == ["bias"]


def test_a_bad_state_dict_writes_nothing():
    model, twin = TiedModel(), TiedTwin()
    before, good = jax.tree.leaves(nnx.state(twin)), model.state_dict()
    for change, message in [
        ({"blocks.1.0.bias": torch.ones(5)}, "has shape"),
        ({"head.weight": torch.ones(4, 4)}, "tied"),
        ({"more": torch.ones(1)}, "more"),
    ]:
        with pytest.raises(ValueError, match=message):
            port.match(model, twin, RENAME).copy_weights(good | change)
    with pytest.raises(ValueError, match="meta"):
        port.match(nn.Linear(4, 4, device="meta"), twin.h[0].dense).copy_weights()
    assert_equal(nnx.state(twin), before)


def test_wrappers_need_no_glue():
    inner = torch.nn.Sequential(torch.nn.Linear(2, 3))
    model = torch.nn.DataParallel(torch.compile(inner))
    net = port.match(model, nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))).copy_weights()
    assert np.array_equal(net.layers[0].kernel[...], inner[0].weight.detach().T)


def test_an_error_is_short_and_ends_with_what_to_paste():
    def block():
        return torch.nn.ModuleDict(
            {"up_proj": torch.nn.Linear(2, 5), "mix": torch.nn.Linear(2, 2, bias=False)}
        )

    model = torch.nn.ModuleDict({"h": torch.nn.ModuleList(block() for _ in range(30))})
    params = {
        "h": [
            {"up": {"kernel": np.zeros((2, 5)), "bias": np.zeros(5)}, "mix": {"weight": np.zeros((2, 2))}}
            for _ in range(30)
        ]
    }
    with pytest.raises(port.MatchError) as raised:
        port.match(model, params)
    text = str(raised.value)
    assert (
        len(raised.value.problems) == 150
        and len(text.splitlines()) < 15
        and "'transpose' would fit too" in text
    )
    pasted = eval(f"dict({text[text.index(chr(10) + 'rename=') :]})")
    assert (
        pasted["rename"] == {"h.*.up_proj": "h.*.up"} and len(port.match(model, params, **pasted).links) == 90
    )
