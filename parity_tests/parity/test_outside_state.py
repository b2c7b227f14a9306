"""Every call of a port starts from the same outside state, and a check leaves that as it was."""

import argparse
import collections
import dataclasses
import functools
import importlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax import random as jr
from torch import nn

from jaxgrad import parity, port
from parity_tests.helpers import normal

pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.slow]
X = normal(0, (4, 8), "float32")
KEY = jr.key(0)


def drop(x, key):
    return 2 * x * jr.bernoulli(key, 0.5, x.shape)


@dataclasses.dataclass(slots=True)
class Keys:
    key: jax.Array
    advances: bool = True
    calls: int = 0

    def __call__(self):
        key, subkey = jr.split(self.key)
        self.calls += 1
        if self.advances:
            self.key = key
        return subkey


class Net(nnx.Module):
    def __init__(self, keys):
        self.dense = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        self.next_key = lambda: keys()

    def __call__(self, x):
        return drop(self.dense(x), self.next_key())


def by_check(keys):
    return parity.check(nn.Dropout(), lambda x, _: drop(x, keys()), X, KEY)


def by_check_model(keys):
    model = nn.Sequential(collections.OrderedDict(dense=nn.Linear(8, 8), drop=nn.Dropout()))
    mapping = port.match(model, Net(keys))
    mapping.copy_weights()
    return parity.check_model(mapping, X, modes=("train",))


def by_check_run(keys, steps=1, log=lambda loss: None, wrap=lambda step: step):
    model = nn.Linear(8, 8, bias=False)
    with parity.watch(model, steps) as run:
        for _ in range(steps):
            model.zero_grad()
            model(nn.functional.dropout(torch.tensor(X))).square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()

    def step(params, state, x):
        dropped = drop(x, keys())
        loss, grads = jax.value_and_grad(lambda params: jnp.mean((dropped @ params["kernel"]) ** 2))(params)
        log(loss)
        return optax.tree.add_scale(params, -0.1, grads), state

    return parity.check_run(
        run, port.match(model, {"kernel": jnp.zeros((8, 8))}), (), wrap(step), [X] * steps
    )


@pytest.mark.parametrize("check", [by_check, by_check_model, by_check_run])
@pytest.mark.parametrize(("advances", "verdict"), [(True, "pass"), (False, "fail")])
def test_a_key_that_is_split_in_python(check, advances, verdict):
    keys = Keys(KEY, advances)
    report = check(keys)
    assert report.verdict == verdict, report
    assert keys.key is KEY and keys.calls == 0


def test_a_key_that_is_split_inside_jit_is_stuck():
    keys = Keys(KEY)
    assert by_check_run(keys, 2, wrap=jax.jit).verdict == "fail"
    assert keys.key is KEY


def folding_in(counter):
    return lambda: jr.fold_in(KEY, next(counter))


def taking_from(keys):
    return lambda: next(keys)


def in_a_namespace_made_late():
    holders = {}

    def next_key():
        holder = holders.setdefault("keys", argparse.Namespace(key=KEY))
        holder.key, key = jr.split(holder.key)
        return key

    return next_key


def with_a_cache():
    first_key = functools.cache(lambda: jr.key(0))
    counter = itertools.count()
    return lambda: jr.fold_in(first_key(), next(counter))


def seeded_by(generator):
    return lambda: jr.key(generator.integers(2**31))


SOURCES = {
    "a namespace that the first step makes": in_a_namespace_made_late,
    "a cache": with_a_cache,
    "NumPy's generator": lambda: seeded_by(np.random.default_rng(0)),
    "a list": lambda: functools.partial(list.pop, list(jr.split(KEY))),
    "a list's own method": lambda: list(jr.split(KEY)).pop,
    "an iterator": lambda: functools.partial(next, iter(list(jr.split(KEY)))),
    "a generator": lambda: taking_from(key for key in jr.split(KEY)),
    "a count": lambda: folding_in(itertools.count()),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_second_check_finds_the_same_keys(source):
    keys = SOURCES[source]()
    window = collections.deque([1.0], maxlen=1)
    for _ in range(2):
        report = by_check_run(keys, 2, window.append)
        assert report.ok, report
    assert list(window) == [1.0]


def test_one_step_needs_only_one_key():
    table = jr.split(KEY, 1)
    counter = itertools.count()
    assert by_check_run(taking_from(iter(list(table)))).ok
    assert by_check_run(lambda: table[next(counter)]).ok


def test_a_tracer_that_cannot_be_put_back_gets_advice():
    holder = collections.UserDict(key=KEY)

    def next_key():
        holder["key"], key = jr.split(holder["key"])
        return key

    with pytest.raises(RuntimeError, match="pass it as an argument"):
        by_check_run(next_key, 2)


def test_a_stateful_nnx_module_as_the_port():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    assert parity.check(nn.Dropout(), dropout.__call__, X).ok
    assert parity.check(nn.BatchNorm1d(8), lambda x, norm=norm: norm(x), X).ok
    assert dropout.rngs.count[...] == 0 and not np.any(norm.mean[...])


def test_the_line_at_which_tracing_stops_is_named():
    def log(loss):
        return float(loss)

    (doubt,) = by_check_run(Keys(KEY), log=log).unresolved
    assert doubt.jax_at.code == "return float(loss)"


def test_state_in_a_module_a_class_or_a_named_tuple_is_put_back(tmp_path, monkeypatch):
    (tmp_path / "shared_state.py").write_text("import jax\nrate = 0.5\nkey = jax.random.key(0)\n")
    monkeypatch.syspath_prepend(tmp_path)
    state = importlib.import_module("shared_state")
    first_key = state.key
    context = collections.namedtuple("Context", "scales")(iter([1.0]))

    class Log:
        pass

    def split():
        state.key, subkey = jr.split(state.key)
        return subkey

    def ported(x):
        Log.latest = y = next(context.scales) * x * jr.bernoulli(split(), state.rate, x.shape)
        return 2 * y

    parity.check(nn.Dropout(), ported, X).assert_ok()
    assert state.key is first_key and not hasattr(Log, "latest") and list(context.scales) == [1.0]


@pytest.mark.parametrize("base", [dict, collections.OrderedDict, list, set, collections.deque])
def test_a_check_calls_no_method_of_a_container_that_the_port_can_reach(base):
    def refuse(self, *args):
        raise AssertionError("the port never asks for this")

    methods = dict.fromkeys(["__iter__", "__getitem__", "values", "items", "keys", "clear"], refuse)
    registry = type("Registry", (base,), methods)()
    registry.calls = 0

    def ported(x):
        registry.calls += 1
        return jnp.tanh(x)

    parity.check(torch.tanh, ported, X).assert_ok()
    assert registry.calls == 0


def test_a_key_in_a_dict_that_mirrors_its_attributes_is_put_back():
    class Settings(dict):
        def __setattr__(self, name, value):
            vars(self)[name] = self[name] = value

    settings = Settings()
    settings.key = KEY

    def next_key():
        settings.key, key = jr.split(settings.key)
        return key

    assert by_check_run(next_key, 2).verdict == "pass"
    assert settings.key is KEY and settings["key"] is KEY


@pytest.mark.parametrize("check", [by_check, by_check_model])
def test_a_key_is_not_taken_to_change_because_a_second_call_raises(check):
    report = check(taking_from(iter([KEY])))
    assert report.verdict == "inconclusive", report
    assert "a second call has raised StopIteration" in report.unresolved[0].detail


def test_a_counter_in_a_numpy_array_advances_and_is_put_back():
    count = np.zeros((), int)

    def next_key():
        count[...] += 1
        return jr.fold_in(KEY, int(count))

    assert by_check_run(next_key, 2).verdict == "pass"
    assert count == 0
