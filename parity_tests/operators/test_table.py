"""The functions of torch's own operator table, through the torch side of the checks."""

import jax
import numpy as np
import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from jaxgrad import parity
from jaxgrad._bridge.tensors import to_numpy, to_tensor
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.rules import judge

pytestmark = pytest.mark.filterwarnings("ignore")
# What these return is whatever was in the memory.
UNINITIALISED = ("empty", "resize")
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
        return [y.to_dense() if torch.is_tensor(y) else y for y in outputs]

    return fn, [np.array(to_numpy(x)) for x in leaves if is_float32(x)]


@pytest.mark.sampled(60)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_the_twin_is_the_function_and_watching_changes_no_bit(op):
    fn, inputs = function_of(op)

    def values():
        torch.manual_seed(0)
        return [np.array(to_numpy(y)) for y in fn(*map(to_tensor, inputs)) if torch.is_tensor(y)]

    expected = values()
    with parity.watch(torch.nn.Identity()):
        np.testing.assert_equal(values(), expected)
    try:
        recording = parity.record(fn, *inputs)
    except ValueError as error:
        assert "randomness" in str(error)
        state = torch.get_rng_state()
        fn(*map(to_tensor, inputs))
        assert not state.equal(torch.get_rng_state())
        return
    for key, theirs in recording.results().items():
        # A port that gives torch's real result, and whose twin is that very result, must not be blamed for
        # it.
        twin = theirs.exact if theirs.exact is not None else theirs.value
        assert judge(theirs, Measured(theirs.value, twin, coarsest=theirs.coarsest)).status in (
            "ok",
            "empty",
        ), key
        if theirs.value.dtype.kind in "fc":
            scale = np.abs(theirs.value[np.isfinite(theirs.value)]).max(initial=0)
            np.testing.assert_allclose(
                twin, theirs.value, atol=1e-3 * max(scale, theirs.unit), err_msg=str(key)
            )
