"""`check_run` sees the whole of a step, in any precision, and says what it could not see."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn

import jaxgrad
from benchmarks import loops
from jaxgrad import optim, parity, port
from jaxgrad.parity._io.fields import loop_from
from jaxgrad.parity._loop import expected
from parity_tests.helpers import assert_equal, normal

pytestmark = pytest.mark.usefixtures("float32")
DATA = normal(0, (3, 8, 4), "float32")


def linear(bias=True, **options):
    torch.manual_seed(0)
    mapping = port.match(
        nn.Linear(4, 6, bias=bias), nnx.Linear(4, 6, use_bias=bias, rngs=nnx.Rngs(0), **options)
    )
    mapping.copy_weights()
    return mapping


def watched(model, optimizer, steps=3, after=lambda: None, loss=lambda m, x: m(x).square().mean(), **options):
    with parity.watch(model, steps, **options) as run:
        for x in torch.tensor(DATA[:steps]):
            optimizer.zero_grad()
            loss(model, x).backward()
            optimizer.step()
            after()
    return run


def step_with(factor=1.0):
    def step(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: factor * jnp.mean(net(x).astype("f4") ** 2))(net))

    return step


def check(run, mapping, tx, step=None):
    optimizer = tx if isinstance(tx, nnx.Optimizer) else nnx.Optimizer(mapping.flax_model, tx, wrt=nnx.Param)
    return parity.check_run(run, mapping, optimizer, step or step_with(), DATA)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "precision"), [("two optimizers that step at once", "autocast"), ("a mean of means", "bfloat16")]
)
def test_rows_of_the_power_table(row, precision):
    recipe, fault = loops.ROWS[row]
    model, run = loops.watched(recipe, 0, precision)
    assert len(run.steps) == loops.STEPS
    assert loops.checked(model, run, recipe, 0, precision).verdict == "pass"
    assert loops.checked(model, run, recipe.but(**fault), 0, precision).failures[0].question == "formula"


@pytest.mark.sampled(2)
@pytest.mark.versions
@pytest.mark.parametrize("precision", loops.PRECISIONS)
@pytest.mark.parametrize("row", ["another clipping norm", "Adafactor on a larger loss"])
def test_the_twin_changes_no_bit_of_the_real_run(row, precision):
    with_twin, without = (loops.watched(loops.ROWS[row][0], 0, precision, twin)[0] for twin in (True, False))
    assert_equal(with_twin.state_dict(), without.state_dict())


def test_random_draws_are_left_as_they_were():
    def weights(float64):
        torch.manual_seed(0)
        model, own = nn.Sequential(nn.Linear(4, 6), nn.Dropout()), torch.Generator().manual_seed(1)

        def noisy(model, x):
            return model(x + torch.randn(4, generator=own)).sum()

        watched(model, torch.optim.SGD(model.parameters(), 0.1), loss=noisy, float64=float64)
        return model.state_dict(), torch.rand(1), torch.rand(1, generator=own)

    assert_equal(weights(True), weights(False))


def test_a_port_in_half_precision_fails_against_a_loop_in_float32():
    mapping = linear(dtype=jnp.bfloat16)
    run = watched(mapping.torch_model, torch.optim.Adam(mapping.torch_model.parameters()))
    first = check(run, mapping, optim.adam()).failures[0]
    assert (first.question, first.step) == ("precision", 1) and "bfloat16" in first.detail


@pytest.mark.sampled(1)
@pytest.mark.parametrize("is_resumed", [True, False])
def test_factored_state_is_compared(is_resumed):
    mapping = linear(bias=False)
    original = torch.optim.Adafactor(mapping.torch_model.parameters())
    tx = port.resume(mapping, original) if is_resumed else optim.adafactor()
    run = watched(mapping.torch_model, original, 2)
    right = check(run, mapping, tx)
    assert (right.verdict, right.unchecked) == ("pass", []), right
    wrong = check(run, mapping, tx, step_with(100))
    assert wrong.failures[0].what == "col_var" and "row_var" in {f.what for f in wrong.consequences}


def test_what_was_not_compared_is_listed():
    mapping, outside = linear(), nn.Parameter(torch.ones(()))
    model = mapping.torch_model
    model.register_buffer("private", torch.zeros(2), persistent=False)
    original = torch.optim.RMSprop([*model.parameters(), outside])
    run = watched(model, original, 2, lambda: model.private.add_(1))
    tx = optax.chain(optax.rmsprop(1e-2, 0.99, 1e-8, eps_in_sqrt=False), optim.ema())
    report = check(run, mapping, tx)
    assert report.verdict == "pass", report
    for said in (
        "not in the watched model",
        "average of the weights",
        "private, which",
    ):
        assert said in " ".join(report.unchecked)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("steps", [1, 3])
def test_an_average_that_moves_after_the_step(steps):
    class Net(nnx.Linear):
        def __init__(self):
            super().__init__(4, 6, rngs=nnx.Rngs(0))
            self.average = nnx.BatchStat(jnp.zeros(6))

    model = linear().torch_model
    model.register_buffer("average", torch.zeros(6))
    original = torch.optim.SGD(model.parameters(), 0.1)
    run = watched(model, original, steps, lambda: model.average.lerp_(model.bias.detach(), 0.1))

    def verdict(rate):
        def step(net, optimizer, x):
            step_with()(net, optimizer, x)
            net.average[...] += rate * (net.bias[...] - net.average[...])

        return check(run, port.match(model, Net()), optim.sgd(0.1), step).verdict

    assert (verdict(0.1), verdict(0.0)) == ("pass", "fail")


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("rate", "verdict"), [(1e-2, "pass"), (1.002e-2, "inconclusive"), (1.1e-2, "fail")])
def test_without_a_twin(rate, verdict):
    mapping = linear()
    run = watched(
        mapping.torch_model, torch.optim.Adam(mapping.torch_model.parameters(), 1e-2), 2, float64=False
    )
    report = check(run, mapping, optim.adam(rate))
    assert report.verdict == verdict, report
    assert "float64=False" in report.notes[0] and (
        verdict != "pass" or "% of a step could hide" in report.notes[-1]
    )


def test_without_a_twin_a_step_that_is_rounded_away_settles_nothing():
    mapping = linear()
    run = watched(
        mapping.torch_model, torch.optim.SGD(mapping.torch_model.parameters(), 1e-12), 1, float64=False
    )
    assert "could hide a fault of 100%" in check(run, mapping, optim.sgd(0.0)).unresolved[0].detail


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("loosened", "verdict"), [(1, "fail"), (100, "pass")])
def test_the_room_for_a_cancelled_gradient_cannot_be_loosened_a_hundredfold(loosened, verdict, monkeypatch):
    mapping = linear()
    run = watched(mapping.torch_model, torch.optim.Adam(mapping.torch_model.parameters(), 1e-2), 1)
    monkeypatch.setattr(expected, "AMPLIFIED", loosened * expected.AMPLIFIED)
    assert check(run, mapping, optim.adam(1.00001e-2)).verdict == verdict


@pytest.mark.sampled(1)
@pytest.mark.parametrize("is_traceable", [True, False])
def test_a_step_that_counts_in_python(is_traceable):
    mapping, calls = linear(), []
    original = torch.optim.SGD(mapping.torch_model.parameters(), 0.1)
    run = watched(
        mapping.torch_model, original, after=torch.optim.lr_scheduler.ExponentialLR(original, 0.5).step
    )

    def step(net, optimizer, x):
        if not is_traceable:
            x = np.asarray(x)
        step_with(0.5 ** len(calls))(net, optimizer, x)
        calls.append(None)

    assert check(run, mapping, optim.sgd(0.1), step).verdict == "pass"


@pytest.mark.slow
def test_a_number_that_the_loop_reads_and_feeds_back_is_no_fault():
    mapping = linear(dtype=jnp.bfloat16)

    def balanced(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).float().square().mean()
        return loss / loss.item()

    def step(net, optimizer, x):
        def balanced(net):
            loss = jnp.mean(net(x).astype("f4") ** 2)
            return loss / jax.lax.stop_gradient(loss)

        optimizer.update(net, nnx.grad(balanced)(net))

    run = watched(
        mapping.torch_model, torch.optim.SGD(mapping.torch_model.parameters(), 0.1), 2, loss=balanced
    )
    assert check(run, mapping, optim.sgd(0.1), step).verdict != "fail"
    assert check(run, mapping, optim.sgd(0.12), step).verdict == "fail"


@pytest.mark.sampled(1)
@pytest.mark.versions
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_model(axis_type):
    mapping = linear(bias=False)
    run = watched(mapping.torch_model, torch.optim.Adam(mapping.torch_model.parameters()), 2)
    mesh = jax.make_mesh((2,), ("model",), axis_types=(axis_type,))
    kernel = mapping.flax_model.kernel
    kernel.set_value(jax.device_put(kernel[...], NamedSharding(mesh, P(None, "model"))))
    with jax.set_mesh(mesh):
        report = check(run, mapping, optim.adam(), nnx.jit(step_with()))
    assert (report.verdict, report.notes) == ("pass", []), report


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "verdict"), [(1e-2, "pass"), (1.1e-2, "fail")])
def test_a_kernel_without_float64_in_a_loop(rate, verdict):

    torch.manual_seed(0)
    model = nn.LSTM(4, 8)
    mapping = port.match(model, jaxgrad.nn.LSTM(4, 8, rngs=nnx.Rngs(0)))
    run = watched(
        model, torch.optim.Adam(model.parameters(), 1e-2), loss=lambda m, x: m(x[:, None])[0].square().mean()
    )

    def step(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(x[:, None])[0] ** 2))(net))

    report = check(run, mapping, optim.adam(rate), step)
    assert report.verdict == verdict, report


@pytest.mark.versions
def test_a_fused_step_gets_its_counts_in_float32():
    """CUDA's kernel takes no others. The CPU's does, so a mode under ours looks at what it is given."""
    seen = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "fused_adam" in str(func):
                seen.append((args[0][0].dtype, args[5][0].dtype))
            return func(*args, **(kwargs or {}))

    model = linear().torch_model
    with Spy():
        run = watched(model, torch.optim.Adam(model.parameters(), fused=True), 1)
    assert set(seen) == {(torch.float32, torch.float32), (torch.float64, torch.float32)}
    assert loop_from(run.given).float64.fallback_reason == ""
