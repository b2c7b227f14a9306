"""Optimizer state saved by earlier releases must open and continue. Never rewrite the stored file: add one.

`python -m parity_tests.optim.test_stored FILE [NAME ...]` writes one, of all states or of those named.
"""

import pathlib
import sys

import jax
import numpy as np
import optax
import pytest
from flax import serialization

from jaxgrad import optim, schedules
from parity_tests.helpers import assert_close
from parity_tests.optim.cases import CASES, gradients, run

STORED = {
    name: saved
    for file in sorted((pathlib.Path(__file__).parents[1] / "stored").glob("optimizer-states-*.msgpack"))
    for name, saved in serialization.msgpack_restore(file.read_bytes()).items()
}
OPTIMIZERS = {
    f"{case.name}-{'packed' if foreach else 'plain'}": (case, foreach)
    for case in CASES
    for foreach in {False, case.elementwise}
}


OTHERS = {
    "plateau": lambda: schedules.reduce_lr_on_plateau(0.1, optimizer=optim.adam),
    "transformers_adafactor": lambda: optim.transformers_adafactor(beta1=0.9),
    "grad_scaler": lambda: optim.grad_scaler(optim.adam(), 4.0, growth_interval=2),
    "kahan_sum": lambda: optax.chain(optim.sgd(0.125), optim.kahan_sum()),
    "round_stochastically": lambda: optax.chain(
        optim.sgd(0.125), optim.round_stochastically(jax.random.key(0))
    ),
}
IN_BFLOAT16 = ("kahan_sum", "round_stochastically")


def make(name):
    if name in OTHERS:
        return OTHERS[name]()
    case, foreach = OPTIMIZERS[name]
    return case.make(foreach=foreach)


def write(path, names):
    saved = {}
    for name in names or [*OPTIMIZERS, *OTHERS]:
        params = OPTIMIZERS.get(name, (CASES[0],))[0].params()
        grads = gradients(params, 4)
        if name in IN_BFLOAT16:
            params, grads = optax.tree.cast((params, grads), "bfloat16")
        params, state = run(make(name), params, {k: g[:3] for k, g in grads.items()})
        grads = {k: g[3] for k, g in grads.items()}
        saved[name] = {
            "params": params,
            "state": serialization.to_state_dict(state),
            "grads": grads,
            "update": make(name).update(grads, state, params)[0],
        }
    path.write_bytes(serialization.msgpack_serialize(saved))


@pytest.mark.parametrize("name", STORED)
def test_a_stored_state_opens_whole_and_continues(name):
    saved, tx = STORED[name], make(name)
    fresh = tx.init(saved["params"])
    state = serialization.from_state_dict(fresh, saved["state"])
    assert len(jax.tree.leaves(state)) == len(jax.tree.leaves(saved["state"]))
    assert jax.tree.map(lambda x: (x.shape, x.dtype), state) == jax.tree.map(
        lambda x: (x.shape, x.dtype), fresh
    )
    update, _ = jax.jit(tx.update)(saved["grads"], state, saved["params"])
    if name in IN_BFLOAT16:
        assert jax.tree.leaves(update)[0].dtype == "bfloat16"
        # The stored updates are float32, which it takes float32 gradients to get.
        update, _ = jax.jit(tx.update)(optax.tree.cast(saved["grads"], "float32"), state, saved["params"])
    assert_close(update, saved["update"], OPTIMIZERS.get(name, (CASES[0],))[0].tolerance())


def test_every_layout_is_stored():
    assert set(STORED) >= {*OPTIMIZERS, *OTHERS}


def test_which_leaves_are_packed():
    shapes = [(4096,), (4097,), (2,), (4096,), (4097,), (3,), (2,)]
    state = optim.adagrad(foreach=True).init([np.ones(shape) for shape in shapes] + [np.ones(2, np.float32)])
    assert [stack.shape for stack in state.packed["sum"]] == [(2, 4096), (2, 2)]
    assert [i for i, slot in enumerate(state.slots["sum"]) if slot is not None] == [1, 4, 5, 7]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    write(pathlib.Path(sys.argv[1]), sys.argv[2:])
