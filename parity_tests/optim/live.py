"""Running live `torch.optim` on the same numbers."""

import torch

from parity_tests.helpers import to_numpy
from parity_tests.torch_helpers import default_float64, tensor


def run_torch(case, options, params, grads, active=None, schedule=None, before_step=None):
    """Returns the parameters, and the optimizer's state by parameter name. `grads` are JAX's."""
    with default_float64():
        leaves = {name: tensor(p, True) for name, p in params.items()}
        sequences = {name: tensor(g).conj().resolve_conj().unbind() for name, g in grads.items()}
        optimizer = getattr(torch.optim, case.torch_name)(leaves.values(), **options)
        scheduler = schedule and schedule(optimizer)
        for t in range(len(next(iter(grads.values())))):
            for name, leaf in leaves.items():
                grad = sequences[name][t]
                grad = grad.to_sparse(1) if case.name == "sparse_adam" else grad
                leaf.grad = grad if active is None or active[name][t] else None
            if before_step:
                before_step(list(leaves.values()))
            optimizer.step()
            if scheduler:
                scheduler.step()
    return {name: to_numpy(leaf) for name, leaf in leaves.items()}, {
        n: optimizer.state[p] for n, p in leaves.items()
    }


def foreach_settings(case):
    return [{}] if case.name in ("muon", "sparse_adam") else [{"foreach": False}, {"foreach": True}]
