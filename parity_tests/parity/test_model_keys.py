"""A model whose key is the same in every call fails, wherever its keys come from."""

import jax
import pytest
import torch
from flax import linen, nnx
from jax import random as jr
from torch import nn

from jaxgrad import parity, port
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (4, 8), "float32")
KEY = jr.key(1)


def drop(x, key):
    return x * jr.bernoulli(key, 0.75, x.shape) / 0.75


class InTorch(nn.Module):
    def __init__(self, is_seeded=False):
        super().__init__()
        self.dense = nn.Linear(8, 8)
        self.is_seeded = is_seeded

    def forward(self, x, key=None):
        if self.is_seeded:
            torch.manual_seed(0)
        return nn.functional.dropout(self.dense(x), 0.25)


class InNnx(nnx.Module):
    def __init__(self, pick):
        self.rngs = nnx.Rngs(0)
        self.dense = nnx.Linear(8, 8, rngs=self.rngs)
        self.pick = pick

    def __call__(self, x, key=None):
        return drop(self.dense(x), self.pick(self, key))


class InLinen(linen.Module):
    pick: object

    @linen.compact
    def __call__(self, x):
        return drop(linen.Dense(8, name="dense")(x), self.pick(self))


def with_nnx(pick, *inputs, **options):
    return InNnx(pick), inputs, options


def with_linen(pick, make_key=lambda: jr.key(2)):
    module = InLinen(pick)

    def flax_fn(variables, x, train):
        return module.apply(variables, x, rngs={"dropout": make_key()}), {}

    return jax.eval_shape(module.init, KEY, X), (), {"flax_fn": flax_fn}


def given(model, key):
    return key


def constant(*_):
    return jr.key(0)


def next_of_state(model, key):
    return model.rngs.dropout()


def hands_in_a_key(model, x):
    return model(x, jr.key(2))


def counted_in_python(model, key):
    model.calls = getattr(model, "calls", 0) + 1
    return jr.fold_in(KEY, model.calls)


def staying(model, key):
    return model.rngs.default.key[...]


def lost_in_checkpoint(model, key):
    graph, state = nnx.split(model.rngs)
    return jax.checkpoint(lambda state: nnx.merge(graph, state)())(state)


def lost_in_a_clone(model, key):
    return nnx.clone(model.rngs)()


def only_calls(model, x):
    return model(x)


class HandsInAKey:
    def __call__(self, model, x):
        return model(x, jr.key(2))


PORTS = {
    "a step's number": (
        lambda: with_nnx(lambda model, step: jr.fold_in(KEY, step), kwargs={"key": 7}),
        "pass",
    ),
    "a count in Python": (lambda: with_nnx(counted_in_python), "pass"),
    "one that an object makes": (lambda: with_nnx(given, flax_fn=HandsInAKey()), "pass"),
    "one that flax_fn reads": (lambda: with_nnx(given, flax_fn=lambda m, x: m(x, KEY)), "pass"),
    "a state that stays in jit": (lambda: with_nnx(nnx.jit(staying)), "fail"),
    "a state that stays, with flax_fn": (lambda: with_nnx(staying, flax_fn=only_calls), "fail"),
    "a state that is lost": (lambda: with_nnx(lost_in_checkpoint, flax_fn=only_calls), "fail"),
    "a state that the model clones": (lambda: with_nnx(lost_in_a_clone, flax_fn=only_calls), "fail"),
    "a global in Linen": (lambda: with_linen(lambda self: KEY), "fail"),
    "its state": (lambda: with_nnx(next_of_state), "pass"),
    "its state, in a copy": (lambda: with_nnx(next_of_state, flax_fn=lambda m, x: nnx.clone(m)(x)), "pass"),
    "an input": (lambda: with_nnx(given, KEY), "pass"),
    "one that flax_fn makes": (lambda: with_nnx(given, flax_fn=hands_in_a_key), "pass"),
    "Linen's": (lambda: with_linen(lambda self: self.make_rng("dropout")), "pass"),
    "Linen's, from a global": (
        lambda: with_linen(lambda self: self.make_rng("dropout"), lambda: KEY),
        "pass",
    ),
    "a state that stays": (lambda: with_nnx(lambda model, key: model.rngs.default.key[...]), "fail"),
    "a constant": (lambda: with_nnx(constant), "fail"),
    "a global": (lambda: with_nnx(lambda model, key: KEY), "fail"),
    "a constant beside an input": (lambda: with_nnx(constant, KEY), "fail"),
    "a constant beside flax_fn's": (lambda: with_nnx(constant, flax_fn=hands_in_a_key), "fail"),
    "a constant in Linen": (lambda: with_linen(constant), "fail"),
}
FORWARD = {"modes": ("train",), "order": 0}


def matched(model, net):
    mapping = port.match(model, net)
    mapping.copy_weights()
    return mapping


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("make", "verdict"), PORTS.values(), ids=PORTS)
def test_the_key_has_to_change_from_call_to_call(make, verdict):
    net, inputs, options = make()
    report = parity.check_model(matched(InTorch(), net), X, *inputs, **options, **FORWARD)
    assert report.verdict == verdict, report
    assert all("the same in every call" in failure.detail for failure in report.failures)


@pytest.mark.slow
@pytest.mark.parametrize(("is_seeded", "verdict"), [(True, "pass"), (False, "fail")])
def test_a_fixed_key_is_right_if_torch_seeds_each_call(is_seeded, verdict):
    mapping = matched(InTorch(is_seeded), InNnx(constant))
    assert parity.check_model(mapping, X, **FORWARD).verdict == verdict
    assert parity.replay(parity.record_model(mapping, X, **FORWARD), mapping.flax_model).verdict == verdict


@pytest.mark.slow
def test_a_fixed_key_under_checkpoint_is_found_with_gradients():
    class Recomputed(InNnx):
        def __call__(self, x):
            return jax.checkpoint(lambda h: drop(h, jr.key(0)))(self.dense(x))

    assert parity.check_model(matched(InTorch(), Recomputed(None)), X, modes=("train",)).verdict == "fail"
