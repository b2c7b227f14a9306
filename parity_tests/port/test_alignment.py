"""The `rename=` that `match` offers follows the structure, has no wrong pair, and is blank where in doubt."""

import ast
import re

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from flax import linen, nnx
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from jaxgrad import port
from parity_tests.helpers import assert_equal

KEY = jax.random.key(0)


def offered(model, ours, rename=None):
    with pytest.raises(port.MatchError) as raised:
        port.match(model, ours, rename)
    found = re.search(r"\nrename=(\{.*?\n\})", str(raised.value), re.DOTALL)
    return ast.literal_eval(found[1]) if found else {}


def layers(**children):
    return nn.ModuleDict(children)


def dense(inputs=4, outputs=4):
    return nnx.Linear(inputs, outputs, rngs=nnx.Rngs(0))


class Holder(nnx.Module):
    def __init__(self, **children):
        for name, child in children.items():
            setattr(self, name, child)


def test_a_common_prefix_is_one_rule():
    def stack():
        return layers(fc=nn.Linear(4, 6), norm=nn.LayerNorm(4))

    def port_of_stack():
        return Holder(fc=dense(4, 6), norm=nnx.LayerNorm(4, rngs=nnx.Rngs(0)))

    model = layers(model=layers(encoder=stack(), decoder=stack()), head=nn.Linear(4, 4))
    ours = Holder(decoder=port_of_stack(), encoder=port_of_stack(), head=dense())
    assert offered(model, ours) == {"model": ""}


@pytest.mark.parametrize("is_sorted", [False, True])
def test_linens_automatic_names_go_by_their_numbers(is_sorted):
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(4)(linen.LayerNorm()(x)) + linen.Dense(4)(x)

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            for _ in range(12):
                x = Block()(x)
            return linen.Dense(4)(x)

    blocks = (layers(a=nn.Linear(4, 4), b=nn.Linear(4, 4), norm=nn.LayerNorm(4)) for _ in range(12))
    model = layers(blocks=nn.ModuleList(blocks), head=nn.Linear(4, 4))
    variables = Net().init(KEY, np.ones(4))
    assert offered(model, jax.tree.map(np.array, variables) if is_sorted else variables) == {
        "blocks.*.a": "Block_*.Dense_0",
        "blocks.*.b": "Block_*.Dense_1",
        "blocks.*.norm": "Block_*.LayerNorm_0",
        "head": "Dense_0",
    }


def test_equinoxs_fields_go_by_their_order_however_they_are_nested():
    class Block(eqx.Module):
        second: eqx.nn.LayerNorm
        wide: eqx.nn.Linear
        narrow: eqx.nn.Linear
        norm: eqx.nn.LayerNorm

    mlp = layers(fc1=nn.Linear(4, 8, False), fc2=nn.Linear(8, 4, False))
    model = layers(norm1=nn.LayerNorm(4), mlp=mlp, norm2=nn.LayerNorm(4))
    linears = eqx.nn.Linear(4, 8, False, key=KEY), eqx.nn.Linear(8, 4, False, key=KEY)
    found = offered(model, Block(eqx.nn.LayerNorm(4), *linears, eqx.nn.LayerNorm(4)))
    assert found == {"norm1": "second", "mlp.fc1": "wide", "mlp.fc2": "narrow", "norm2": "norm"}


def test_flaxs_attention_takes_torchs_whole_or_its_projections_in_any_order():
    ours = Holder(mix=nnx.MultiHeadAttention(2, 4, rngs=nnx.Rngs(0)))
    assert offered(layers(attn=nn.MultiheadAttention(4, 2)), ours) == {"attn": "mix"}
    bart = layers(attn=layers(**{f"{name}_proj": nn.Linear(4, 4) for name in ("k", "v", "q", "out")}))
    parts = {"k": "key", "v": "value", "q": "query", "out": "out"}
    assert offered(bart, ours) == {f"attn.{name}_proj": f"mix.{part}" for name, part in parts.items()}
    anonymous = Holder(**{name: dense() for name in "zyxw"})
    assert set(offered(bart, anonymous).values()) == {...}


def test_an_order_that_was_sorted_away_or_not_followed_leaves_blanks():
    model = layers(first=nn.Linear(4, 4), second=nn.Linear(4, 4), last=nn.Linear(4, 2))
    ours = Holder(z=dense(), y=dense(), x=dense(4, 2))
    assert offered(model, ours) == {"first": "z", "second": "y", "last": "x"}
    blank = {"first": ..., "second": ..., "last": "x"}
    assert offered(model, nnx.eval_shape(lambda: Holder(z=dense(), y=dense(), x=dense(4, 2)))) == blank
    assert offered(model, Holder(x=dense(4, 2), z=dense(), y=dense())) == blank
    with pytest.raises(port.MatchError, match="still has a blank for 'first'"):
        port.match(model, ours, blank)


def test_a_list_that_counts_no_activations_is_not_completed_wrongly():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    ours = nnx.Sequential(dense(), dense(), dense())
    port.match(model, ours, offered(model, ours)).copy_weights()
    assert_equal([layer.kernel[...].T for layer in ours.layers], [layer.weight for layer in model[::2]])


def test_a_stack_and_the_users_own_rules():
    blocks = nn.ModuleList(layers(a=nn.Linear(4, 6), b=nn.Linear(6, 4)) for _ in range(3))
    model = layers(net=layers(blocks=blocks, head=nn.Linear(4, 4)))
    stacked = nnx.vmap(lambda _: Holder(a=dense(4, 6), b=dense(6, 4)))(np.arange(3))
    assert offered(model, Holder(scanned=stacked, head=dense()), {"net": ""}) == {"net.blocks.*": "scanned"}


def test_haikus_names_pair():
    model = layers(
        table=nn.Embedding(9, 4), conv=nn.Conv1d(4, 4, 3), norm=nn.LayerNorm(4), mix=nn.Linear(4, 4)
    )
    params = {
        "net/embed": {"embeddings": np.zeros((9, 4))},
        "net/conv1_d": {"w": np.zeros((3, 4, 4)), "b": np.zeros(4)},
        "net/layer_norm": {"scale": np.zeros(4), "offset": np.ones(4)},
        "net/linear": {"w": np.zeros((4, 4)), "b": np.zeros(4)},
    }
    loaded = port.match(model, params, offered(model, params)).copy_weights()
    assert_equal(
        [loaded["net/linear"]["w"], loaded["net/conv1_d"]["w"], loaded["net/layer_norm"]["offset"]],
        [model.mix.weight.T, model.conv.weight.permute(2, 1, 0), model.norm.bias],
    )


def renamed_port(model, seed, is_sorted):
    """A pytree with Flax's layouts and made-up names, and the name there of each of torch's layers."""
    rng, truth, seen = np.random.default_rng(seed), {}, set()

    def word():
        return "x" + "".join(rng.choice(list("abcdefghij"), 6))

    def leaves(module):
        found = {}
        for name, tensor in module.state_dict(keep_vars=True).items():
            if "." in name or name == "num_batches_tracked" or id(tensor) in seen:
                continue
            seen.add(id(tensor))
            shape = tuple(tensor.shape)
            if name == "weight" and isinstance(module, nn.Embedding):
                name = "embedding"
            elif name == "weight" and len(shape) > 1:
                is_flaxs = type(module).__name__ == "Conv1D"
                name, shape = "kernel", shape if is_flaxs else (*shape[2:], shape[1], shape[0])
            found[{"weight": "scale"}.get(name, name).removeprefix("running_")] = np.broadcast_to(
                np.float32(0), shape
            )
        return found

    names = {}

    def build(module, theirs, ours):
        tree = leaves(module)
        for key in tree:
            suffix = "" if key in ("kernel", "embedding", "scale", "bias", "mean", "var") else f".{key}"
            truth[(theirs + suffix).lstrip(".")] = (ours + suffix).lstrip(".")
        for key, child in module.named_children():
            own = key if key.isdecimal() else names.setdefault((type(module), key), word())
            if found := build(child, f"{theirs}.{key}".lstrip("."), f"{ours}.{own}".lstrip(".")):
                tree[own] = found
        return tree

    tree = build(model, "", "")
    return jax.tree.map(np.asarray, tree) if is_sorted else tree, truth


def assert_no_wrong_pair(model, seed, is_sorted):
    """Return the share of torch's layers that the offer pairs."""
    ours, truth = renamed_port(model, seed, is_sorted)
    rules = offered(model, ours)
    paired = 0
    for layer, expected in truth.items():
        for key in sorted(rules, key=lambda key: (-len(key.split(".")) if key else 0, key.count("*"))):
            if hit := re.match(re.escape(key).replace(r"\*", r"(\d+)") + r"(\.|$)" * bool(key), layer):
                if rules[key] is not ...:
                    stars = iter(hit.groups())
                    target = re.sub(r"\*", lambda _, stars=stars: next(stars), rules[key])
                    assert f"{target}.{layer[hit.end() :]}".strip(".") == expected, (layer, rules)
                    paired += 1
                break
        else:
            paired += layer == expected
    if ... not in rules.values():
        assert len(port.match(model, ours, rules).links) == len(jax.tree.leaves(ours))
    return paired / len(truth)


KINDS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.Linear(4, 2),
    lambda: nn.LayerNorm(4),
    lambda: nn.Embedding(4, 4),
]
MODELS = st.recursive(
    st.sampled_from(KINDS).map(lambda make: make()),
    lambda parts: st.lists(parts, min_size=1, max_size=4).flatmap(
        lambda xs: st.sampled_from([nn.ModuleList(xs), layers(**dict(zip("dcba", xs, strict=False)))])
    ),
)


@given(MODELS, st.integers(0, 99), st.booleans())
def test_property_no_wrong_pair_is_offered(inner, seed, is_sorted):
    with torch.device("meta"):
        share = assert_no_wrong_pair(layers(net=inner, head=nn.Linear(3, 3)), seed, is_sorted)
    assert is_sorted or share == 1


def opening_of(model, ours, **options):
    with pytest.raises(port.MatchError) as raised:
        port.match(model, ours, **options)
    return str(raised.value).splitlines()[0]


def test_the_error_opens_and_ends_with_the_fix_and_shows_few_tensors():
    sizes = dict(zip("abcdefghij", range(1, 11), strict=True))
    model = layers(model=layers(**{name: nn.Linear(4, size) for name, size in sizes.items()}))
    ours = {name: {"kernel": np.zeros((4, size)), "bias": np.zeros(size)} for name, size in sizes.items()}
    with pytest.raises(port.MatchError) as raised:
        port.match(model, ours)
    text = str(raised.value)
    assert text.startswith("Pass rename={'model': ''} to match. Without that")
    assert len(text.splitlines()) <= 10 and "and 32 more" in text and len(raised.value.problems) == 40
    ending = re.search(r"^(rename|layouts)=.*", text, re.DOTALL | re.MULTILINE)
    assert eval(f"dict({ending[0]})") == {"rename": {"model": ""}}


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("xy", {"rename": {"a": "x"}}, r"Pass rename=\{'b': 'y'\} to match, merged with .* Without that"),
        ("ay", {"ignore": ["typo"]}, r"Pass rename=\{'b': 'y'\} to match. That does not settle all"),
        ("xy", {}, "Pass the rename= at the end .* fill in each"),
        ("a", {}, "The models do not match. Give each tensor .* ignore="),
    ],
)
def test_the_opening_says_whether_its_advice_is_enough(names, options, expected):
    model = layers(a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    ours = {name: {"bias": np.zeros(4), "kernel": np.zeros((4, 4))} for name in names}
    assert re.match(expected, opening_of(model, ours, **options))
