"""What is refused is wrong: the nearest right program runs, and the message's advice gives the right result.

`test_shards_and_stacks.py` and `test_averages.py` do the same for shards, layouts and averages.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO

import jaxgrad
from jaxgrad import optim, schedules
from parity_tests.helpers import assert_close, assert_equal
from parity_tests.optim.cases import CASES, ids

P = jnp.ones((2, 2))


def first_update(tx, grads=P, params=P, **extra):
    return tx.update(grads, tx.init(P if params is None else params), params, **extra)[0]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "tx",
    [
        optim.adam(),
        optim.adafactor(),
        optim.rprop(),
        optim.asgd(),
        optim.clip_grad_norm(1.0),
        schedules.reduce_lr_on_plateau(0.1, optimizer=optim.rprop),
    ],
)
def test_keywords_for_other_links_pass(tx):
    assert_equal(first_update(tx, value=0.7, ref_params=P, actives=3, values=1), first_update(tx))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["lr", "weight_decay"])
@pytest.mark.parametrize("learned", [jnp.array(-0.1), np.array([0.1, -0.1])], ids=["scalar", "per element"])
@pytest.mark.parametrize("case", [case for case in CASES if "weight_decay" in case.options], ids=ids)
def test_a_learned_hyperparameter_may_be_negative_outside_jit_too(case, learned, name):
    def update(value):
        return first_update(case.make(**{name: value}))

    assert_close(update(learned), jax.jit(update)(learned), case.tolerance())


@pytest.mark.parametrize("name", ["rprop", "asgd", "adafactor"])
@pytest.mark.parametrize("is_unrolled", [False, True])
def test_a_plateau_cannot_rescale_a_step_that_is_not_proportional_to_its_rate(name, is_unrolled):
    tx = optax.chain(getattr(optim, name)(0.1), schedules.reduce_lr_on_plateau(0.1))
    with pytest.raises(ValueError, match=rf"reduce_lr_on_plateau\(lr, optimizer=optim.{name}\)"):
        if is_unrolled:
            jaxgrad.unroll(tx, lambda p, _: p.sum(), P, tx.init(P), None, steps=1)
        else:
            first_update(tx, value=1.0)


def test_the_plateau_that_is_advised_lowers_asgds_rate():
    tx = schedules.reduce_lr_on_plateau(0.1, patience=0, optimizer=lambda lr: optim.asgd(lr, lambd=0))
    state, steps = tx.init(1.0), []
    for _ in range(4):
        update, state = tx.update(1.0, state, 1.0, value=1.0)
        steps.append(update)
    assert_close(steps, [-0.1, -0.1, -0.1, -0.01])  # ASGD works out each rate one step early.


SPARSE = BCOO.fromdense(jnp.eye(2))
MIXED = {"matrix": jnp.eye(2), "bias": jnp.ones(2)}
PARTED = optax.partition({"matrix": optim.muon(), "bias": optim.sgd(0.5)}, {name: name for name in MIXED})
ADVICE = {
    r"call update\(grads, state, params\)": (
        lambda: first_update(optim.sgd(0.5, weight_decay=1), params=None),
        lambda: first_update(optim.sgd(0.5, weight_decay=1)),
        -P,
    ),
    "use sparse_adam": (
        lambda: first_update(optim.adam(0.5), SPARSE),
        lambda: first_update(optim.sparse_adam(0.5, eps=1e-30), SPARSE),
        -jnp.eye(2) / 2,
    ),
    "optax.partition": (
        lambda: first_update(optim.muon(), MIXED, MIXED),
        lambda: first_update(PARTED, MIXED, MIXED)["bias"],
        [-0.5, -0.5],
    ),
    r"write grad_scaler\(optax.MultiSteps": (
        lambda: optim.loss_scale(optax.MultiSteps(optim.grad_scaler(optim.sgd(0.5)), 1).init(P)),
        lambda: first_update(optim.grad_scaler(optax.MultiSteps(optim.sgd(0.5), 1), 4.0), 4 * P),
        -P / 2,
    ),
    "write it with jax.numpy": (
        lambda: schedules.lambda_lr(1.0, lambda t: min(t / 4, 1)),
        lambda: jax.jit(schedules.lambda_lr(1.0, lambda t: jnp.minimum(t / 4, 1)))(1),
        0.25,
    ),
    "put schedule.momentum in it": (
        lambda: optim.sgd([schedules.cyclic_lr(0.5, 1), 0.5], {"w": 0.9}),
        lambda: first_update(optim.sgd([cycle := schedules.cyclic_lr(0.5, 1)], [cycle.momentum]), [P], [P]),
        [-P / 2],
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("advice", ADVICE)
def test_the_advice_gives_the_right_result(advice):
    refused, advised, expected = ADVICE[advice]
    with pytest.raises((TypeError, ValueError), match=advice):
        refused()
    assert_close(advised(), expected)
