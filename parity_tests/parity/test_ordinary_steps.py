"""Steps as people write them, with their logging and their usual slips, against a small Adam loop."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from jaxgrad import parity, port
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
BATCHES = list(normal(0, (2, 8, 4), "float32"))
ADAMW = optax.adamw(0.01, b1=0.5, weight_decay=0.1)


@pytest.fixture(scope="module")
def check():
    """The bias has one element, which fits any explanation."""
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1, dtype=torch.float32)
    mapping = port.match(model, {"kernel": np.zeros((4, 1), "float32"), "bias": np.zeros(1, "float32")})
    start = mapping.copy_weights()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.5, 0.999), weight_decay=0.1)
    with parity.watch(model, steps=2) as run:
        for x in BATCHES:
            optimizer.zero_grad()
            model(torch.tensor(x)).square().mean().backward()
            optimizer.step()

    def check(tx=ADAMW, log=lambda loss: None, power=2, is_applied=True):
        @jax.jit
        def update(params, state, x):
            def loss_fn(params):
                return jnp.mean((x @ params["kernel"] + params["bias"]) ** power)

            loss, grads = jax.value_and_grad(loss_fn)(params)
            if is_applied:
                updates, state = tx.update(grads, state, params)
                params = optax.apply_updates(params, updates)
            return params, state, loss

        def step(params, state, x):
            params, state, loss = update(params, state, x)
            log(loss)
            return params, state

        return parity.check_run(run, mapping, tx.init(start), step, BATCHES)

    return check


LOGS = {
    "formatted": lambda loss: f"{loss:.4f}",
    "awaited": lambda loss: loss.block_until_ready(),
    "in a NumPy array": lambda loss: np.zeros(1).__setitem__(0, loss),
    "as a float": float,
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("log", LOGS.values(), ids=LOGS)
def test_a_step_that_reads_its_loss_gets_a_verdict(check, log):
    assert check(log=log).verdict == "pass"
    (failure,) = check(log=log, power=4).failures
    assert "since the port cannot be traced" in failure.detail


def test_an_error_of_the_step_itself_is_raised(check):
    with pytest.raises(ZeroDivisionError):
        check(log=lambda loss: (f"{loss:.4f}", 1 / 0))


@pytest.mark.slow
def test_a_step_that_logs_its_loss_prints_no_traceback(check, capsys):
    logger = logging.Logger("training")
    logger.addHandler(logging.StreamHandler())
    assert check(log=lambda loss: logger.warning("loss %.3f", loss)).verdict == "pass"
    assert "Traceback" not in capsys.readouterr().err and logging.raiseExceptions


SLIPS = {
    "no update": ({"is_applied": False}, "Make the step apply its gradients"),
    "beta1": ({"tx": optax.adamw(0.01, weight_decay=0.1)}, "Give the port's optimizer torch's beta1"),
    "L2 for AdamW": (
        {"tx": optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.01, b1=0.5))},
        "Compare the weight decay: Adam and SGD add theirs to the gradient",
    ),
    "no decay": ({"tx": optax.adam(0.01, b1=0.5)}, "Compare the weight decay, and which parameters"),
    "the rate": ({"tx": optax.adamw(0.02, b1=0.5, weight_decay=0.1)}, "Compare the learning rates."),
    "Nesterov": ({"tx": optax.nadamw(0.01, b1=0.5, weight_decay=0.1)}, "Compare the two optimizers"),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("options", "advice"), SLIPS.values(), ids=SLIPS)
def test_a_slip_is_one_failure_with_its_own_advice(check, options, advice):
    report = check(**options)
    assert len(report.failures) == 1 and report.failures[0].advice.startswith(advice), report
