"""Split, fused and stacked layers, recurrent and reparametrized ones, and models that are plain pytrees."""

import copy
import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import jaxgrad
from jaxgrad import port
from parity_tests.helpers import OP, TRAJECTORY, assert_close, assert_equal, normal
from parity_tests.port.test_match import made
from parity_tests.torch_helpers import default_float64, tensor

KEY = jax.random.key(0)


def linears(sizes):
    return nn.ModuleDict(
        {name: nn.Linear(4, size) for name, size in zip("qkv", sizes, strict=False)}
    ).double()


def stack_of(make, length):
    return nnx.vmap(lambda key: make(param_dtype=jnp.float64, rngs=nnx.Rngs(key)))(
        jax.random.split(KEY, length)
    )


@pytest.mark.slow
@given(st.lists(st.integers(1, 3), min_size=3, max_size=3), st.integers(1, 3))
def test_unequal_and_interleaved_parts_compute_the_same(widths, heads):
    sizes, x = [heads * width for width in widths], normal(0, (2, 4))

    def separated(y):
        parts = np.split(np.asarray(y).reshape(2, heads, -1), np.cumsum(widths)[:2], -1)
        return [part.reshape(2, -1) for part in parts]

    fused, apart = (
        linears([sum(sizes)]),
        nnx.Dict({n: nnx.Linear(4, s, **made()) for n, s in zip("abc", sizes, strict=True)}),
    )
    port.match(fused, apart, {"q": ("a", "b", "c")}, interleave={"q": heads}).copy_weights()
    assert_close([apart[name](x) for name in "abc"], separated(fused.q(tensor(x)).detach()))
    model, net = linears(sizes), nnx.Dict(all=nnx.Linear(4, sum(sizes), **made()))
    port.match(model, net, {("q", "k", "v"): "all"}, interleave={"all": heads}).copy_weights()
    assert_close(separated(net.all(x)), [model[name](tensor(x)) for name in "qkv"])
    back = port.match(linears(sizes), net, {("q", "k", "v"): "all"}, interleave={"all": heads})
    assert_equal(back.copy_weights_to_torch().state_dict(), model.state_dict())


@pytest.mark.parametrize("target", ["blocks", "blocks.*"])
def test_a_stack_of_twelve_is_in_numeric_order(target):
    model = nn.ModuleDict({"blocks": nn.ModuleList(linears([2, 2]) for _ in range(12))})
    net = nnx.Dict(blocks=stack_of(lambda **k: nnx.Dict(qk=nnx.Linear(4, 4, **k)), 12))
    rename = {"blocks.*": "blocks", ("blocks.*.q", "blocks.*.k"): f"{target}.qk"}
    mapping = port.match(model, net, rename)
    assert_equal(mapping.copy_weights().blocks.qk.kernel[10, :, 2:], model.blocks[10].k.weight.T)
    assert "blocks.qk.kernel[10] (outputs 2:4)" in repr(mapping)


@pytest.mark.parametrize(
    ("sizes", "rename", "options", "message"),
    [
        ([4, 4], {("q", "k"): "a"}, {}, r"becomes \(4, 8\)"),
        ([4], {("q", "k"): "a"}, {}, "other parts are missing"),
        ([9], {"q": ("a", "b")}, {}, "has 9 outputs"),
        ([8], {"q": ("a", "b")}, {"interleave": {"q": 3}}, "over 3 heads"),
        ([8], {"q": ("a", "b")}, {"interleave": {"x": 2}}, "interleave has 'x'"),
    ],
)
def test_joins_that_do_not_fit(sizes, rename, options, message):
    net = nnx.Dict({name: nnx.Linear(4, 4, **made()) for name in "ab"})
    with pytest.raises(port.MatchError, match=message):
        port.match(linears(sizes), net, rename, **options)


def one_step(model, mapping, torch_optimizer, optimizer, seed, skipped=()):
    grads = {
        n: tensor(normal([seed, i], p.shape)) * (n not in skipped)
        for i, (n, p) in enumerate(model.named_parameters())
    }
    for name, p in model.named_parameters():
        p.grad = None if name in skipped else grads[name].clone()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch_optimizer.step()
    if optimizer is not None:
        as_flax = copy.copy(mapping)
        as_flax.flax_model = nnx.clone(mapping.flax_model)
        optimizer.update(mapping.flax_model, nnx.state(as_flax.copy_weights(grads), nnx.Param))


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["alike", "two groups", "other step counts", "frozen", "Adafactor", "compact"]
)
def test_the_state_follows_a_fused_stack_both_ways(how):
    def build():
        torch.manual_seed(0)
        model = nn.ModuleList(linears([2, 3]) for _ in range(3))
        params = list(model.parameters())
        groups = (
            [{"params": params[:5], "lr": 0.1}, {"params": params[5:]}]
            if how in ("two groups", "compact")
            else params
        )
        optimizer = (torch.optim.Adafactor if how == "Adafactor" else torch.optim.NAdam)(
            groups[how == "frozen" :]
        )
        params[0].requires_grad_(how != "frozen")
        net = nnx.Dict(qk=stack_of(lambda **k: nnx.Linear(4, 5, **k), 3))
        return model, port.match(model, net, {("*.q", "*.k"): "qk"}), optimizer

    with default_float64():
        model, mapping, torch_optimizer = build()
        frozen, rare = ["0.q.weight"] * (how == "frozen"), ["1.k.bias"] * (how == "other step counts")
        one_step(model, mapping, torch_optimizer, None, 0, frozen)
        one_step(model, mapping, torch_optimizer, None, 1, frozen + rare)
        optimizer = port.resume(mapping, torch_optimizer, max_norm=1.0, compact=how == "compact")
        for seed, skipped in [(2, frozen), (3, frozen + rare), (4, frozen)]:
            one_step(model, mapping, torch_optimizer, optimizer, seed, skipped)
        fresh, back, fresh_optimizer = build()
        port.hand_back(back, optimizer, fresh_optimizer, model=mapping.flax_model)
    ours, theirs = (
        (m.state_dict(), o.state_dict()["state"])
        for m, o in ((fresh, fresh_optimizer), (model, torch_optimizer))
    )
    assert_close(ours, theirs, TRAJECTORY["float64"])


X, H, C = normal(0, (2, 3)), normal(1, (2, 5)), normal(2, (2, 5))


def gru_with_a_bias():
    cell = nnx.GRUCell(3, 5, **made())
    cell.dense_h = nnx.Linear(5, 15, **made())
    return cell


def in_linen(cls, carry):
    module = cls(5, param_dtype=float)
    return module.init(KEY, carry, X), lambda variables: module.apply(variables, carry, X)[1]


# name: (torch's class, a function that makes the JAX cell and the function for its output)
CELLS = {
    "nnx.LSTMCell": (nn.LSTMCell, lambda: (nnx.LSTMCell(3, 5, **made()), lambda m: m((C, H), X)[1])),
    "nnx.OptimizedLSTMCell": (
        nn.LSTMCell,
        lambda: (nnx.OptimizedLSTMCell(3, 5, **made()), lambda m: m((C, H), X)[1]),
    ),
    "nnx.GRUCell": (nn.GRUCell, lambda: (gru_with_a_bias(), lambda m: m(H, X)[1])),
    "linen.LSTMCell": (nn.LSTMCell, lambda: in_linen(linen.LSTMCell, (C, H))),
    "linen.OptimizedLSTMCell": (nn.LSTMCell, lambda: in_linen(linen.OptimizedLSTMCell, (C, H))),
    "linen.GRUCell": (nn.GRUCell, lambda: in_linen(linen.GRUCell, H)),
    "eqx.LSTMCell": (
        nn.LSTMCell,
        lambda: (eqx.nn.LSTMCell(3, 5, key=KEY), lambda m: jax.vmap(m)(X, (H, C))[0]),
    ),
    "eqx.GRUCell": (nn.GRUCell, lambda: (eqx.nn.GRUCell(3, 5, key=KEY), lambda m: jax.vmap(m)(X, H))),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", CELLS)
def test_cells_compute_the_same_and_come_back(name):
    def output(cell):
        return (
            cell(tensor(X), (tensor(H), tensor(C)))[0] if cls is nn.LSTMCell else cell(tensor(X), tensor(H))
        )

    cls, make = CELLS[name]
    cell, (twin, call) = cls(3, 5).double(), make()
    twin = port.match(cell, twin).copy_weights()
    assert_close(call(twin), output(cell))
    assert_close(output(port.match(cls(3, 5).double(), twin).copy_weights_to_torch()), output(cell))


def test_a_gru_without_the_inner_bias_is_refused_and_so_are_summed_biases_that_train_otherwise():
    with pytest.raises(port.MatchError, match=r"jaxgrad\.nn\.GRU, or give the cell one"):
        port.match(nn.GRUCell(3, 5), nnx.GRUCell(3, 5, **made()))
    cell = nn.LSTMCell(3, 5)
    with pytest.raises(ValueError, match=r"as one sum.*jaxgrad\.nn\.LSTM"):
        mapping = port.match(cell, nnx.LSTMCell(3, 5, **made()))
        port.resume(mapping, torch.optim.Adam(cell.parameters(), weight_decay=0.1))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, functools.partial(torch.optim.SGD, momentum=0.5)])
def test_summed_biases_train_as_torchs_where_the_decay_is_linear(kind):
    cell = nn.LSTMCell(3, 5).double()
    original, net = kind(cell.parameters(), 0.1, weight_decay=0.3), nnx.LSTMCell(3, 5, **made())
    optimizer = port.resume(port.match(cell, net), original, max_norm=0.5)
    for _ in range(3):
        original.zero_grad()
        cell(tensor(X), (tensor(H), tensor(C)))[0].sum().backward()
        nn.utils.clip_grad_norm_(cell.parameters(), 0.5)
        original.step()
        optimizer.update(net, nnx.grad(lambda net: net((C, H), X)[1].sum())(net))
    assert_close(net((C, H), X)[1], cell(tensor(X), (tensor(H), tensor(C)))[0])


def test_two_layers_in_both_directions_load_into_flaxs_rnns():
    def both(size):
        return nnx.Bidirectional(*(nnx.RNN(nnx.OptimizedLSTMCell(size, 5, **made())) for _ in range(2)))

    model, x = nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True).double(), normal(0, (2, 4, 3))
    net = port.match(model, nnx.Sequential(both(3), both(10))).copy_weights()
    assert_close(net(x), model(tensor(x))[0])
    model, net = (
        nn.LSTM(3, 5, 2).double(),
        nnx.Dict(a=nnx.LSTMCell(3, 5, **made()), b=nnx.LSTMCell(5, 5, **made())),
    )
    port.match(model, net, {"l0": "a", "l1": "b"}).copy_weights()
    assert_equal(net.b.ig.kernel[...], model.weight_ih_l1[10:15].T)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True, "proj_size": 2}),
        ("GRU", {"num_layers": 2, "bidirectional": True}),
        ("GRU", {"bias": False, "batch_first": True}),
    ],
)
def test_our_recurrent_layers_have_torchs_values_and_gradients(kind, options, strict):
    model, net = (
        getattr(nn, kind)(3, 5, **options).double(),
        getattr(jaxgrad.nn, kind)(3, 5, **options, **made()),
    )
    mapping, x, lengths = port.match(model, net), normal(0, (4, 4, 3)), [2, 4, 1, 3]
    mapping.copy_weights()
    _, state = model(tensor(x))
    hx = jax.tree.map(lambda h: h.detach().numpy(), state)
    assert_close(net(x, hx), model(tensor(x), state))
    assert_close(net(x[0]), model(tensor(x[0])))
    packed, last = model(nn.utils.rnn.pack_padded_sequence(tensor(x), lengths, model.batch_first, False))
    output = nn.utils.rnn.pad_packed_sequence(packed, model.batch_first)[0]
    assert_close(net(x, lengths=np.array(lengths)), (output, last))
    output.sin().sum().backward()
    grads = nnx.grad(lambda net: jnp.sin(net(x, lengths=np.array(lengths))[0]).sum())(net)
    assert_close({name: grads[name][...] for name in grads}, {n: p.grad for n, p in model.named_parameters()})


NORMS = {
    "weight": [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm],
    "spectral": [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm],
}


class Wrapped(linen.Module):
    wrapper: type

    @linen.compact
    def __call__(self, x):
        layer = self.wrapper(
            linen.Conv(3, (3,), padding=0, param_dtype=float, name="conv"), param_dtype=float
        )
        return layer(x) if self.wrapper is linen.WeightNorm else layer(x, update_stats=False)


@pytest.mark.sampled(4)
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("kind", "form", "library"), itertools.product(NORMS, (0, 1), ("nnx", "linen")))
def test_both_forms_of_the_norms_pair_with_flaxs(kind, form, library):
    def build():
        return nn.ModuleDict({"conv": NORMS[kind][form](nn.Conv1d(3, 3, 3).double())})

    torch.manual_seed(0)
    model, x = build(), normal(0, (2, 3, 5))
    with torch.no_grad():
        for p in model.parameters():
            p.mul_(1 + torch.rand_like(p))
        for _ in range(500):  # The two power iterations differ until they have converged.
            expected = model.conv(tensor(x))
    name = f"{kind.title()}Norm"
    if library == "nnx":
        twin = nnx.Dict(conv=getattr(nnx, name)(nnx.Conv(3, 3, 3, padding=0, **made()), **made()))
    else:
        twin = Wrapped(getattr(linen, name)).init(KEY, x.mT)
    twin = port.match(model, twin).copy_weights()
    back = port.match(build(), twin).copy_weights_to_torch().eval()
    assert_close(back.conv(tensor(x)), expected, 1e-10)
    actual = twin.conv(x.mT) if library == "nnx" else Wrapped(getattr(linen, name)).apply(twin, x.mT)
    assert_close(actual.mT, expected, 1e-10)


EQUINOX = {
    "linear": (lambda: nn.Linear(4, 4), lambda: eqx.nn.Linear(4, 4, key=KEY), (4,)),
    "conv": (lambda: nn.Conv2d(3, 3, 3), lambda: eqx.nn.Conv2d(3, 3, 3, key=KEY), (3, 5, 4)),
    "transposed": (
        lambda: nn.ConvTranspose1d(3, 3, 3, 2),
        lambda: eqx.nn.ConvTranspose1d(3, 3, 3, 2, key=KEY),
        (3, 5),
    ),
    "attention": (
        lambda: nn.MultiheadAttention(4, 2, bias=False),
        lambda: eqx.nn.MultiheadAttention(2, 4, key=KEY),
        (3, 4),
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", EQUINOX)
def test_equinox_layers(name):
    make, make_twin, shape = EQUINOX[name]
    layer, xs = make().double(), [normal(0, shape)] * (3 if name == "attention" else 1)
    expected = jax.tree.leaves(layer(*map(tensor, xs)))[0]
    assert_close(port.match(layer, make_twin()).copy_weights()(*xs), expected, OP["float64"])


def test_an_equinox_model_is_resumed_and_handed_back():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)).double()
    net = eqx.nn.Sequential(
        [eqx.nn.Linear(3, 3, key=KEY), eqx.nn.Lambda(jnp.tanh), eqx.nn.Linear(3, 1, key=KEY)]
    )
    torch_optimizer = torch.optim.Adam(
        [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
    )
    mapping = port.match(model, net)
    tx, state, net = port.resume(mapping, torch_optimizer)
    updates, state = tx.update(
        eqx.filter_grad(lambda m: m(X[0])[0])(net), state, eqx.filter(net, eqx.is_inexact_array)
    )
    model(tensor(X[0])).backward()
    torch_optimizer.step()
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="pass the trained model as model="):
        port.hand_back(mapping, state, torch_optimizer)
    port.hand_back(mapping, state, torch_optimizer, model=eqx.apply_updates(net, updates))
    assert_close(model.state_dict(), expected)


def test_a_plain_dict_does_not_say_how_a_square_weight_lies():
    model, tree = (
        nn.ModuleDict({"value": nn.Linear(4, 4, bias=False)}),
        {"value": {"weight": jnp.zeros((4, 4))}},
    )
    with pytest.raises(port.MatchError, match="layouts="):
        port.match(model, tree)
    assert_equal(
        port.match(model, tree, layouts={"": "same"}).copy_weights()["value"]["weight"], model.value.weight
    )


def test_lora_needs_only_the_gradients_of_what_is_trained():
    model = nn.ModuleDict(
        {
            "base": nn.Linear(4, 4).requires_grad_(False),
            "a": nn.Linear(4, 2, False),
            "b": nn.Linear(2, 4, False),
        }
    )
    net = nnx.Dict(base=nnx.Linear(4, 4, **made()), lora=nnx.LoRA(4, 2, 4, **made()))
    mapping = port.match(model, net, {"a.weight": "lora.lora_a", "b.weight": "lora.lora_b"})
    optimizer = port.resume(mapping, torch.optim.SGD(model.parameters(), 1.0), max_norm=100.0)
    optimizer.update(net, nnx.state(net, nnx.LoRAParam))
    assert not net.lora.lora_a[...].any() and np.array_equal(net.base.kernel[...], model.base.weight.T)
    with pytest.raises(ValueError, match=r"no entry for.*lora_a"):
        optimizer.update(net, nnx.state(net, nnx.PathContains("lora_b")))


def test_a_registered_layer_and_its_subclasses():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = nn.Parameter(torch.randn(8, 4))

    port.register_layer(Gate, names={"both": ("a.kernel", "b.kernel")}, layouts={"both": "transpose"})
    model = type("Child", (Gate,), {})()
    net = port.match(
        model, nnx.Dict({n: nnx.Linear(4, 4, use_bias=False, **made()) for n in "ab"})
    ).copy_weights()
    assert_equal(net.b.kernel[...], model.both[4:].T)
    with pytest.raises(ValueError, match=r"layouts\['both'\] must be one of"):
        port.register_layer(Gate, layouts={"both": "flip"})
