"""Arguments of the wrong kind, as they come from mixing up the two frameworks' objects."""

import jax.numpy as jnp
import optax
import pytest
import torch
from flax import nnx

import jaxgrad
from jaxgrad import optim, parity, port

LAYER = torch.nn.Linear(2, 2, bias=False)
ADAM = torch.optim.Adam(LAYER.parameters())


def matched():
    return port.match(LAYER, nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("argument", "call"),
    [
        ("mapping", lambda: port.resume(LAYER, ADAM)),
        ("mapping", lambda: port.hand_back(LAYER, None, ADAM)),
        ("mapping", lambda: parity.check_model(LAYER)),
        ("mapping", lambda: parity.check_training(LAYER, ADAM, None, sum, sum, [])),
        ("optimizer", lambda: parity.check_training(matched(), ADAM, optax.adam(1), sum, sum, [])),
        ("torch_optimizer", lambda: port.resume(matched(), ADAM.state_dict())),
        ("named_parameters", lambda: port.from_torch(ADAM, LAYER)),
        ("named_parameters", lambda: port.from_torch(ADAM, LAYER.parameters())),
        ("make_optimizer", lambda: parity.check_optimizer(ADAM, optim.adam())),
        ("channels", lambda: port.after_flatten((4, 8, 8))),
        ("tx", lambda: jaxgrad.unroll(ADAM, sum, 1.0, None, None, steps=1)),
        ("tx", lambda: jaxgrad.lookahead(optim.adam)),
        ("key", lambda: jaxgrad.stochastic_round(jnp.ones(2), torch.Generator())),
    ],
)
def test_the_error_names_the_argument(argument, call):
    with pytest.raises(TypeError, match=f"^{argument} must"):
        call()
