"""Where `ema` and `swa` may stand, and which steps they count."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

from jaxgrad import optim
from parity_tests.helpers import assert_close
from parity_tests.optim.cases import run

# The rate is 0 at first, so the weight goes to 0, 1 and 2. With a decay of 1/2 the average ends at 1.25.
WARMING_UP = optim.sgd(lambda count: jnp.minimum(count, 1.0))
PLACES = {
    "alone": (optax.chain(WARMING_UP, optim.ema(0.5)), 1),
    "inside": (optax.MultiSteps(optax.chain(WARMING_UP, optim.ema(0.5)), 4), 4),
    "declared": (optax.chain(optax.MultiSteps(WARMING_UP, 4), optim.ema(0.5, every=4, count_empty=True)), 4),
}


def state_after(tx, grads):
    return run(tx, np.zeros(()), np.asarray(grads, float))[1]


@pytest.mark.parametrize("place", PLACES)
def test_a_step_at_a_rate_of_zero_counts(place):
    tx, micro_batches = PLACES[place]
    state = state_after(tx, [-1] * 3 * micro_batches)
    restored = serialization.from_bytes(tx.init(np.zeros(())), serialization.to_bytes(state))
    assert optim.averaged_params(restored) == jax.jit(optim.averaged_params)(state) == 1.25


@pytest.mark.parametrize("average", [optim.ema(0.5), optim.swa(start=100), optim.swa(every=8)])
@pytest.mark.parametrize("read", [optim.averaged_params, jax.jit(optim.averaged_params)])
def test_an_average_after_the_accumulation_is_refused(average, read):
    state = state_after(optax.chain(optim.grad_scaler(optax.MultiSteps(WARMING_UP, 4)), average), [-1] * 12)
    with pytest.raises(ValueError, match="Put it inside"):
        read(state)


def test_a_stored_average_that_has_counted_no_micro_batch_can_be_read():
    accumulation, average = state_after(optax.chain(optax.MultiSteps(WARMING_UP, 4), optim.ema()), [-1] * 12)
    assert optim.averaged_params((accumulation, average._replace(count=jnp.array(3)))) == average.params


def test_a_step_that_the_scaler_skips_counts_with_the_unchanged_weights():
    """With momentum the weight goes to 1, stays, and goes to 2.5. The average goes to 1, 1 and 1.75."""
    inner = optax.MultiSteps(optax.chain(optim.sgd(1.0, momentum=0.5), optim.ema(0.5)), 2)
    tx = optim.grad_scaler(inner, 2.0)
    assert optim.averaged_params(state_after(tx, [-2, -2, np.inf, -2, -1, -1])) == 1.75


@pytest.mark.parametrize(
    ("average", "expected"),
    [
        (optim.ema(0.5, from_init=True), 2.125),
        (optim.swa(from_init=True), 1.5),
        (optim.ema(0.5, from_init=True, start=2), 1.5),
        (optim.ema(lambda taken: taken / (taken + 1.0)), 2.0),
    ],
)
def test_by_hand_as_the_weight_goes_from_0_to_3(average, expected):
    state = state_after(optax.chain(optim.sgd(1.0), average), [-1] * 3)
    assert_close(optim.averaged_params(state), expected)
