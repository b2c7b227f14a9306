import contextlib

import numpy as np
import torch

from parity_tests.helpers import to_numpy


def tensor(x, requires_grad=False):
    x = np.asarray(x)
    return torch.tensor(to_numpy(x)).to(getattr(torch, x.dtype.name)).requires_grad_(requires_grad)


def torch_value_and_pullback(fn, x, g):
    """In JAX's convention for complex cotangents."""
    x = tensor(x, True)
    y = fn(x)
    return y, torch.autograd.grad(y, x, tensor(g).to(y.dtype).conj())[0].conj()


@contextlib.contextmanager
def default_float64():
    """torch keeps some optimizer state in its default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
