"""What the checks do about memory and disk, and with a torch model that has no weights of its own."""

import functools
import gc
import resource
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from jaxgrad import nn, optim, parity, port
from jaxgrad._bridge.disk import Disk
from jaxgrad.parity import _memory
from jaxgrad.parity._float64 import compiling
from jaxgrad.parity._float64.program import Program
from parity_tests.helpers import assert_equal, normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (2, 160), "float32")


def torch_model():
    return torch.nn.Sequential(torch.nn.Linear(160, 160), torch.nn.Tanh(), torch.nn.Linear(160, 2))


def flax_model(activation=nnx.tanh):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(160, 160, rngs=rngs), activation, nnx.Linear(160, 2, rngs=rngs))


@pytest.fixture
def mapping():
    torch.manual_seed(0)
    found = port.match(torch_model(), flax_model())
    found.copy_weights()
    return found


def watched(mapping, steps=2):
    model = mapping.torch_model
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    with parity.watch(model, steps) as run:
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.tensor(X)).sum().backward()
            optimizer.step()
    return run


def check_run(mapping, run):
    def step(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: jnp.sum(net(x)))(net))

    optimizer = nnx.Optimizer(mapping.flax_model, optim.sgd(0.1), wrt=nnx.Param)
    return parity.check_run(run, mapping, optimizer, step, [X] * len(run.steps))


def test_a_check_that_cannot_fit_is_refused_before_the_model_runs(mapping, monkeypatch):
    run = watched(mapping)
    mapping.torch_model.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    monkeypatch.setattr(_memory, "free_memory", lambda: 2**20)
    checks = {
        "check_model": lambda: parity.check_model(mapping, X),
        "record_model": lambda: parity.record_model(mapping, X),
        "watch": lambda: watched(mapping),
        "check_run": lambda: check_run(mapping, run),
    }
    for name, check in checks.items():
        with pytest.raises(
            MemoryError, match=rf"{name} needs about .* GiB is free. Check a model that is cut"
        ):
            check()


def test_a_limit_on_the_process_counts_as_what_is_free():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = int(_memory._read_bytes("/proc/self/status", "VmData:")) + 2**28
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        assert 0 < _memory.free_memory() < 2**29
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def test_float64_copies_stay_in_memory_only_while_there_is_plenty(monkeypatch):
    sizes = _memory.Sizes(total=2**30, largest=2**20)
    for free, room in [(3, 0.25), (12, 0.25), (32, 5)]:
        monkeypatch.setattr(_memory, "free_memory", lambda free=free: free * 2**30)
        assert sizes.working_room == room * 2**30


def test_finished_checks_keep_no_weights_and_a_bounded_number_of_programs(monkeypatch):
    def programs_left_by(width, rows):
        weight = normal(width, (width, rows), "float32")
        parity.check(lambda x: x @ torch.tensor(weight), lambda x: x @ weight, normal(0, width, "float32"))
        gc.collect()
        return jax.devices()[0].client.live_executables()

    monkeypatch.setattr(compiling, "_MOST_OPERATIONS", 400)
    counts = [len(programs_left_by(width, 1)) for width in range(2, 6)]
    assert counts[-1] <= counts[-2]
    assert not any("f32[6,1000]" in x.hlo_modules()[0].to_string() for x in programs_left_by(6, 1000))


def test_running_out_is_an_error_and_no_verdict(mapping):
    def greedy(model, x):
        torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(MemoryError, match="the check ran out of memory"):
        parity.check_model(mapping, X, torch_fn=greedy)


def test_a_full_disk_is_named_and_the_model_ends_as_it_began(mapping, monkeypatch):
    weights = {name: x.clone() for name, x in mapping.torch_model.state_dict().items()}
    monkeypatch.setattr(tempfile, "TemporaryFile", functools.partial(open, "/dev/full", "r+b"))
    for check in (lambda: parity.check_model(mapping, X), lambda: watched(mapping)):
        with pytest.raises(OSError, match=r"No space left.*make room there, or set TMPDIR"):
            check()
        assert_equal(dict(mapping.torch_model.state_dict()), weights)


@given(st.lists(st.tuples(st.sampled_from([3, 1024, 1500, 5000]), st.booleans()), max_size=12))
def test_arrays_on_disk_stay_whole_while_others_are_dropped(plan):
    disk = Disk()
    kept = []
    for seed, (size, drops_one) in enumerate(plan):
        array = normal(seed, (size,), "float32")
        kept.append((disk.keep(array), array))
        if drops_one:
            kept.pop(0)
    assert all(np.array_equal(np.asarray(copy), array) for copy, array in kept)


def test_a_run_holds_a_frozen_weight_once_and_no_large_array_in_memory(mapping):
    mapping.torch_model[0].requires_grad_(False)
    run = watched(mapping, steps=3)
    gc.collect()
    frozen = [step[when]["0.weight"] for step in run.steps for when in ("before", "after")]
    assert len(set(map(id, frozen))) == 1 and not isinstance(frozen[0], np.ndarray)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_model_is_checked_in_its_shards(kind, mapping, monkeypatch):
    net = mapping.flax_model
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("d",), (kind,)), jax.P(None, "d"))
    first = jax.device_put(net.layers[0].kernel[...], sharding)
    net.layers[0].kernel.set_value(first)
    if kind == jax.sharding.AxisType.Explicit:
        net.layers[1] = lambda x: jax.sharding.reshard(jnp.tanh(x), sharding.update(spec=jax.P()))
    exact = Program.exact
    seen = []
    earlier = {id(x): x for x in jax.live_arrays() if x is not first}  # Other tests may have left some.

    def watching(*args, **kwargs):
        found = exact(*args, **kwargs)
        seen.extend(x.sharding for x in jax.live_arrays() if x.shape == first.shape and id(x) not in earlier)
        return found

    monkeypatch.setattr(Program, "exact", watching)
    parity.check_model(mapping, X, modes=("eval",)).assert_ok()
    check_run(mapping, watched(mapping)).assert_ok()
    assert seen and all(len(one.device_set) == 4 for one in seen)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("activation", "verdict"), [(nnx.tanh, "pass"), (nnx.soft_sign, "fail")])
def test_a_model_on_the_meta_device_is_recorded_from_its_checkpoint(activation, verdict, mapping):
    with torch.device("meta"):
        empty = torch_model()
    abstract = port.match(empty, nnx.eval_shape(flax_model))
    with pytest.raises(ValueError, match="pass its weights as state_dict="):
        parity.record_model(abstract, X)
    recording = parity.record_model(abstract, X, state_dict=mapping.torch_model.state_dict())
    assert parity.replay(recording, flax_model(activation)).verdict == verdict
    assert all(p.is_meta for p in empty.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "verdict"), [(1e-3, "pass"), (1.02e-3, "fail")])
def test_the_faint_rows_of_unlikely_tokens_leave_a_step_conclusive(rate, verdict):
    """Their gradients are near Adam's eps, and far below the noise of the other rows."""
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 8192)
    model.bias.data[4:] = -18
    mapping = port.match(model, nnx.Linear(16, 8192, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(mapping.copy_weights(), optim.adam(rate), wrt=nnx.Param)
    model.bias.requires_grad_(False)
    x = normal(0, (4, 16), "float32")
    with parity.watch(model, 1) as run:
        torch.nn.functional.cross_entropy(model(torch.tensor(x)), torch.arange(4)).backward()
        torch.optim.Adam([model.weight]).step()

    def step(net, optimizer, x):
        grads = nnx.grad(lambda net: nn.functional.cross_entropy(net(x), jnp.arange(4)))(net)
        optimizer.update(net, grads, active=mapping.active({"bias": False}))

    assert parity.check_run(run, mapping, optimizer, step, [x]).verdict == verdict
