"""The temporaries of some optimizers, read off the compiled programs."""

import functools

import jax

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
