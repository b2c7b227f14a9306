"""The functions of torch's own operator table, through the torch side of the checks."""

import contextlib

import jax
import numpy as np
import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from jaxgrad import parity
from jaxgrad._bridge.tensors import to_numpy, to_tensor
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import largest, wide
from jaxgrad.parity._judge.rules import judge

pytestmark = pytest.mark.filterwarnings("ignore")
# What these return is whatever was in the memory.
UNINITIALISED = ("empty", "resize")
# An eigenvector may have another sign in float64. A port with the real result's signs must pass all the same.
ANY_SIGN = ("linalg.eigh",)
OPS = [
    op
    for op in op_db
    if torch.float32 in op.supported_dtypes("cpu")
    and not any(word in op.name for word in (*UNINITIALISED, "jiterator"))
]


def is_float32(x):
    return torch.is_tensor(x) and x.dtype == torch.float32 and x.layout == torch.strided


def function_of(op):
    """The op on its first sample that has several elements, as a function of that sample's float tensors."""
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float32))
    sample = next((s for s in samples if is_float32(s.input) and s.input.numel() > 3), samples[0])
    leaves, tree = jax.tree.flatten((sample.input, tuple(sample.args), dict(sample.kwargs)))

    def fn(*xs):
        given = iter(xs)
        first, args, kwargs = tree.unflatten([next(given) if is_float32(x) else x for x in leaves])
        result = op(first, *args, **kwargs)
        outputs = result if isinstance(result, tuple | list) else [result]
        if op.name == "linalg.eig":  # torch refuses a gradient that depends on an eigenvector's phase.
            outputs = [y.abs() for y in outputs]
        return [y.to_dense() if torch.is_tensor(y) else y for y in outputs]

    return fn, [np.array(to_numpy(x)) for x in leaves if is_float32(x)]


@pytest.mark.sampled(60)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_the_twin_is_the_function_and_watching_changes_no_bit(op):
    fn, inputs = function_of(op)

    def values_and_gradients():
        torch.manual_seed(0)
        xs = [to_tensor(x).requires_grad_(op.supports_autograd) for x in inputs]
        try:
            ys = [y for y in fn(*xs) if torch.is_tensor(y)]
        except RuntimeError:  # One of its inputs has no gradient.
            xs = list(map(to_tensor, inputs))
            ys = [y for y in fn(*xs) if torch.is_tensor(y)]
        for y in ys:
            if y.requires_grad:
                with contextlib.suppress(RuntimeError):
                    y.abs().sin().sum().backward(retain_graph=True)
        return [np.array(to_numpy(y)) for y in ys + [x.grad for x in xs if x.grad is not None]]

    expected = values_and_gradients()
    with parity.watch(torch.nn.Identity()):
        np.testing.assert_equal(values_and_gradients(), expected)
    state = torch.get_rng_state()
    try:
        recording = parity.record(fn, *inputs)
    except ValueError as error:
        fn(*map(to_tensor, inputs))
        assert "randomness" in str(error) and not state.equal(torch.get_rng_state())
        return
    for key, theirs in recording.results().items():
        if op.name in ANY_SIGN:
            # Where float64 has chosen other signs, a port with torch's real ones must not be blamed.
            if not np.allclose(theirs.exact, theirs.value, atol=1e-3):
                port = Measured(theirs.value, wide(theirs.value), coarsest=theirs.coarsest)
                assert judge(theirs, port).status in ("ok", "empty"), key
        elif theirs.value.dtype.kind in "fc":
            scale = max(largest(theirs.value), theirs.unit)
            np.testing.assert_allclose(theirs.exact, theirs.value, atol=1e-3 * scale, err_msg=str(key))
