"""A port whose step is called once for each micro-batch."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState
from torch import nn

import jaxgrad
from jaxgrad import optim, parity, port
from parity_tests.helpers import normal

pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.slow]
DATA = normal(0, (9, 6, 4), "float32")


def watched(model, make, counts=(3, 3), schedule=lambda step: 1, skipped=None, limit=None):
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    batches = iter(torch.tensor(DATA))
    with parity.watch(model, len(counts)) as run:
        for step, count in enumerate(counts):
            for x in itertools.islice(batches, count):
                ((model(x) - x).square().mean() / count).backward()
            if limit:
                nn.utils.clip_grad_norm_(model.parameters(), limit)
            if step != skipped:
                optimizer.step()
                scheduler.step()
            optimizer.zero_grad()
    return run


def jax_loss(params, x):
    return jnp.mean((x @ params["kernel"] + params["bias"] - x) ** 2)


def checked(tx, make=torch.optim.Adam, loss=jax_loss, batches=DATA, **options):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    params = {"kernel": jnp.zeros((4, 4)), "bias": jnp.zeros(4)}
    run = watched(model, make, **options)

    @jax.jit
    def step(params, state, x):
        state = state.replace(params=params).apply_gradients(grads=jax.grad(loss)(params, x))
        return state.params, state

    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    return parity.check_run(run, port.match(model, params), state, step, batches)


def by_hand(rate):
    """SGD on the mean of three gradients, with no counter that the check knows."""

    def update(grads, state, params):
        count, total = state
        total = optax.tree.add(total, grads)
        is_last = count % 3 == 2
        updates = optax.tree.scale(-rate(count // 3) * is_last / 3, total)
        return updates, (count + 1, optax.tree.scale(1 - is_last, total))

    return optax.GradientTransformation(lambda params: (jnp.array(0), optax.tree.zeros_like(params)), update)


ADAM = optax.adam(1e-3)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), ADAM)
SGD = {"make": torch.optim.SGD}
WARM_UP = {"schedule": lambda step: step}
RIGHT = {
    "clipped": (optax.MultiSteps(CLIPPED, 3), {"limit": 0.1}),
    "endless batches": (optax.MultiSteps(ADAM, 3), {"batches": itertools.cycle(DATA)}),
    "a shorter step": (optax.MultiSteps(ADAM, lambda step: 3 - 2 * step), {"counts": (3, 1)}),
    "a warm-up": (optax.MultiSteps(optax.adam(lambda step: 1e-3 * step), 3), WARM_UP),
    "apply_every": (optax.chain(optax.apply_every(3), optax.sgd(lambda step: 1e-3 / 3)), SGD),
    "by hand": (by_hand(lambda step: 1e-3), SGD),
    "by hand, with a warm-up": (by_hand(lambda step: 1e-3 * step), SGD | WARM_UP),
    "the first is skipped": (optax.MultiSteps(ADAM, 3), {"counts": (3, 3, 3), "skipped": 0}),
    "the second is skipped": (optax.MultiSteps(ADAM, 3), {"counts": (3, 3, 3), "skipped": 1}),
}


@pytest.mark.parametrize(("tx", "options"), RIGHT.values(), ids=RIGHT)
def test_calls_that_gather_gradients_make_one_step(tx, options):
    report = checked(tx, **options)
    assert report.ok and report.title.endswith("over 2 steps"), report


def with_absolute_error(params, x):
    return jnp.mean(jnp.abs(x @ params["kernel"] + params["bias"] - x))


WRONG = {
    "gradient is torch's times 3": (optax.MultiSteps(ADAM, 3, use_grad_mean=False), {}),
    "which is torch's times 3": (optax.MultiSteps(CLIPPED, 3, use_grad_mean=False), {"limit": 0.1}),
    "in with_absolute_error": (optax.MultiSteps(ADAM, 3), {"loss": with_absolute_error}),
    "learning rate is 0": (optax.MultiSteps(ADAM, 3), WARM_UP),
    "one step behind": (
        optax.MultiSteps(optax.adam(lambda step: 1e-3 * step), 3),
        {"schedule": lambda step: step + 1, "counts": (3, 3, 3)},
    ),
    "update": (
        optax.inject_hyperparams(optax.sgd)(lambda step: 1e-3 * step),
        SGD | {"schedule": lambda step: step + 1, "counts": (1, 1)},
    ),
    "rest were not used": (ADAM, {}),
}


@pytest.mark.parametrize("said", WRONG)
def test_a_wrong_port_gets_its_true_cause(said):
    tx, options = WRONG[said]
    report = checked(tx, **options)
    assert len(report.failures) == 1 and said in " ".join(str(report).split()), report


@pytest.mark.parametrize("count", [2, 5])
def test_too_few_micro_batches(count):
    with pytest.raises(ValueError, match=f"batches has {count} entries"):
        checked(optax.MultiSteps(ADAM, 3), batches=DATA[:count])


def test_nnx_with_dropout_statistics_and_clipping():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Linear(4, 4))
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(jaxgrad.nn.BatchNorm(4), nnx.Dropout(0.25, rngs=rngs), nnx.Linear(4, 4, rngs=rngs))
    run = watched(model, torch.optim.Adam, limit=0.1)

    @nnx.jit
    def step(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean((net(x) - x) ** 2))(net))

    # The norm's bias starts at 0, so the rounding of optax's bias correction shows in it.
    optimizer = nnx.Optimizer(net, optax.MultiSteps(CLIPPED, 3), wrt=nnx.Param)
    report = parity.check_run(run, port.match(model, net), optimizer, step, DATA)
    assert report.ok, report


def clipped_by(factor):
    return optax.stateless(lambda grads, _: optax.tree.scale(factor(optax.tree.norm(grads)), grads))


CLIPS = {
    "optax": optax.clip_by_global_norm,
    "optim": optim.clip_grad_norm,
    "minimum": lambda limit: clipped_by(lambda norm: jnp.minimum(1, limit / (norm + 1e-6))),
    "maximum": lambda limit: clipped_by(lambda norm: 1 / jnp.maximum(1, norm / limit)),
    "where": lambda limit: clipped_by(lambda norm: jnp.where(norm > limit, limit / norm, 1)),
}


@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_a_limit_that_no_step_reaches_is_compared(clip):
    same = checked(optax.chain(clip(30), ADAM), counts=(1, 1), limit=30)
    assert same.ok and not same.unchecked, same
    (failure,) = checked(optax.chain(clip(20), ADAM), counts=(1, 1), limit=30).failures
    assert "30 in torch, but 20 in JAX" in failure.detail


def test_a_limit_that_only_the_port_has_is_listed():
    report = checked(optax.chain(CLIPS["optax"](30), ADAM), counts=(1, 1), limit=None)
    (line,) = report.unchecked
    assert report.ok and "norm of 30" in line, report


@pytest.mark.parametrize(("eps", "verdict"), [(1e-8, "pass"), (1e-3, "fail")])
def test_radams_injected_eps(eps, verdict):
    tx = optax.inject_hyperparams(optax.radam)(1e-3, eps=eps)
    assert checked(tx, torch.optim.RAdam, counts=(1, 1)).verdict == verdict
