"""What has to hold for the preview of any optimizer. `make` builds one from a list of parameters."""

import random

import numpy as np
import torch

import torch_ref
from parity_tests.helpers import FINITE_DIFFERENCES, assert_close, assert_equal, normal
from parity_tests.torch_helpers import tensor

SHAPES = [(3, 4), (5,)]


def warmed_up(make, steps):
    """An optimizer after `steps` steps, with the next gradients in place."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    params = [tensor(normal(i, shape), True) for i, shape in enumerate(SHAPES)]
    optimizer = make(params)
    for t in range(steps + 1):
        for i, p in enumerate(params):
            p.grad = tensor(normal(10 * t + i + 5, p.shape))
        if t < steps:
            optimizer.step()
    return optimizer, params


def taken(optimizer, params):
    before = [p.detach().clone() for p in params]
    optimizer.step()
    return [(new - old).detach() for new, old in zip(params, before, strict=True)]


def check_value(make):
    """Two further steps must be those of a run that was never previewed."""
    for steps in (0, 2):
        plain = warmed_up(make, steps)
        expected = taken(*plain), taken(*plain)
        previewed = warmed_up(make, steps)
        previews = [torch_ref.calc_delta_theta(previewed[0], False) for _ in range(2)]
        assert not any(change.requires_grad for change in previews[0])
        assert_equal(previews, [expected[0]] * 2)
        assert_equal((taken(*previewed), taken(*previewed)), expected)


def check_derivative(make, tolerance=FINITE_DIFFERENCES, size=1e-6):
    """Along one direction in the gradients and one in the parameters, against the real step."""
    weights, direction = ([tensor(normal(seed + i, s)) for i, s in enumerate(SHAPES)] for seed in (70, 80))

    def dot(xs, ys):
        return sum((x * y).sum() for x, y in zip(xs, ys, strict=True))

    def moved(of_grads, amount):
        optimizer, params = warmed_up(make, 2)
        for p, d in zip(params, direction, strict=True):
            (p.grad if of_grads else p.data).add_(d, alpha=amount)
        return dot(taken(optimizer, params), weights)

    optimizer, params = warmed_up(make, 2)
    grads = [p.grad.requires_grad_() for p in params]
    total = dot(torch_ref.calc_delta_theta(optimizer, False, detach_dt=False), weights)
    slopes = torch.autograd.grad(total, grads + params, materialize_grads=True)
    assert_equal(total, moved(True, 0))
    expected = [(moved(of_grads, size) - moved(of_grads, -size)) / (2 * size) for of_grads in (True, False)]
    actual = [dot(slopes[:2], direction), dot(slopes[2:], direction)]
    assert_close(torch.stack(actual), torch.stack(expected), tolerance)
