"""What a compiled step and a compiled preview hold in memory."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxgrad
from jaxgrad import optim
from parity_tests.optim.cases import CASES, ids

PARAMS = [jnp.ones((128, 128), jnp.float32)] * 4 + [jnp.ones(8, jnp.float32)] * 4
LEAF_BYTES = PARAMS[0].nbytes


# SparseAdam needs a mask: see docs/performance.md.
@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", [c for c in CASES if c.elementwise and c.name != "sparse_adam"], ids=ids)
def test_steps_and_previews_need_no_temporary_of_a_leafs_size(case, float32):
    tx = getattr(optim, case.name)(foreach=True, **({"momentum": 0.9} if case.name == "sgd" else {}))

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def preview(params, state, grads):
        return jaxgrad.calc_delta_theta(tx, grads, state, params)

    arguments = PARAMS, tx.init(PARAMS), PARAMS
    for fn in (jax.jit(step, donate_argnums=(0, 1)), jax.jit(preview)):
        memory = fn.lower(*arguments).compile().memory_analysis()
        assert memory.temp_size_in_bytes < LEAF_BYTES / 4
    assert memory.output_size_in_bytes < 4.25 * LEAF_BYTES
