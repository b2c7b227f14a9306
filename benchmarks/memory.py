"""The temporaries of some optimizers, and of differentiating a run, read off the compiled programs."""

import functools

import jax
import jax.numpy as jnp

import jaxgrad
from benchmarks.steps import WORKLOADS, optax_side, random_arrays
from benchmarks.timing import print_table
from jaxgrad import optim

EXCEPTIONS = {
    "Adadelta with weight decay": optim.adadelta(weight_decay=0.1),
    "RMSprop with momentum, centering and weight decay": optim.rmsprop(
        momentum=0.9, centered=True, weight_decay=0.1
    ),
    "SparseAdam on dense gradients": optim.sparse_adam(),
    "Adafactor": optim.adafactor(),
    "Muon": optim.muon(),
}


def hypergradients() -> None:
    """By the rate, through 100 steps of Adam on a two-layer MLP."""
    params = random_arrays([(512, 512)] * 2, 0)
    batches = jnp.zeros((100, 32, 512))

    def loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
        return jnp.mean((jnp.tanh(x @ params[0]) @ params[1] - x) ** 2)

    def after_training(lr: float, params: list[jax.Array], batches: jax.Array, remat: bool) -> jax.Array:
        tx = optim.adam(lr)
        return loss(jaxgrad.unroll(tx, loss, params, tx.init(params), batches, remat=remat)[0], batches[0])

    rows = []
    for derivative, remat in ((jax.grad, False), (jax.grad, True), (jax.jacfwd, False)):
        program = jax.jit(derivative(functools.partial(after_training, remat=remat)))
        used = program.lower(1e-3, params, batches).compile().memory_analysis().temp_size_in_bytes
        rows.append([derivative.__name__, str(remat), f"{used / sum(p.nbytes for p in params):.0f}"])
    print_table("A derivative through 100 steps", ["By", "remat", "Temporaries, to the parameters"], rows)


def temporaries() -> None:
    params = random_arrays([shape for shape in WORKLOADS["transformer"] if len(shape) == 2], 0)  # For Muon.
    grads, size = jax.device_put(params), sum(p.nbytes for p in params)
    rows = []
    for name, tx in EXCEPTIONS.items():
        preview = jax.jit(functools.partial(jaxgrad.calc_delta_theta, tx)).lower(grads, tx.init(grads), grads)
        used = (
            optax_side(tx, params, grads).temporary_bytes,
            preview.compile().memory_analysis().temp_size_in_bytes,
        )
        rows.append([name, *(f"{count / size:.2f}" for count in used)])
    print_table(
        "Temporaries, to the size of the transformer's matrices", ["Optimizer", "Step", "Preview"], rows
    )
