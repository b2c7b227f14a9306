"""The test suite's tables of ops and optimizers, a port and the checks, with torch on its GPU."""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

import jaxgrad
import torch_ref
from device_check.outcomes import Check, Skipped
from parity_tests.helpers import MUON, OP, TRAJECTORY, assert_close, normal, value_and_pullback
from parity_tests.ops import cases as ops
from parity_tests.optim import cases as optimizers
from parity_tests.torch_helpers import tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 40


def describe_torch() -> str:
    if DEVICE == "cuda":
        return f"torch runs on cuda: {torch.cuda.get_device_name()}."
    return "torch runs on the CPU."


def _op(case: ops.Case, device: str) -> None:
    given, expected = [], []
    for dtype in ("float32", "bfloat16"):
        x = tensor(ops.sample(dtype)).to(device).requires_grad_()
        y = case.call(torch_ref, x, ops.A)
        cotangent = normal(1, tuple(y.shape), dtype)
        given.append((ops.sample(dtype), cotangent))
        expected.append((y, torch.autograd.grad(y, x, tensor(cotangent).to(y))[0]))

    @jax.jit
    def ours(given: list[Any]) -> list[Any]:
        return [value_and_pullback(lambda x: case.call(jaxgrad, x, ops.A), *pair) for pair in given]

    for actual, theirs in zip(ours(given), expected, strict=True):
        assert_close(actual, theirs, OP[actual[0].dtype.name])


def _optimizer(case: optimizers.Case, device: str) -> None:
    """The steps, and then both sides' previews of the next one."""
    params = case.params("float32")
    grads = optimizers.gradients(params, STEPS + 1)
    leaves = {name: tensor(p).to(device).requires_grad_() for name, p in params.items()}
    theirs = getattr(torch.optim, case.torch_name)(leaves.values(), **case.full)
    for t in range(STEPS + 1):
        for name, leaf in leaves.items():
            grad = tensor(grads[name][t]).to(device)
            leaf.grad = grad.to_sparse(1) if case.name == "sparse_adam" else grad
        if t < STEPS:
            theirs.step()
    previews = dict(zip(leaves, torch_ref.calc_delta_theta(theirs), strict=True))
    tx = case.make(foreach=True)

    @jax.jit
    def ours(params: Any, grads: Any) -> tuple[Any, Any]:
        after, state = optimizers.take_steps(tx, params, jax.tree.map(lambda g: g[:-1], grads))
        return after, jaxgrad.calc_delta_theta(tx, jax.tree.map(lambda g: g[-1], grads), state, after)

    after, delta = ours(params, grads)
    reached = {name: leaf.detach().cpu().numpy() for name, leaf in leaves.items()}
    ahead = {name: reached[name] + change.cpu().numpy() for name, change in previews.items()}
    for pair in ((after, reached), (jax.tree.map(np.add, after, delta), ahead)):
        moves = (optimizers.displacement(side, params) for side in pair)
        assert_close(*moves, MUON if case.name == "muon" else TRAJECTORY["float32"])


def _with_flax(name: str, device: str) -> None:
    if importlib.util.find_spec("flax") is None:
        raise Skipped("flax is not installed")
    from device_check import porting

    getattr(porting, name)(device)


def checks(device: str = DEVICE) -> Iterator[Check]:
    for name in (
        "resume_and_hand_back",
        "check_functions",
        "check_optimizers",
        "check_models",
        "check_loops",
        "check_fused_steps",
        "check_rnns_in_eval_mode",
        "check_randomness",
        "check_attention_in_a_loop",
        "check_attention_with_dropout",
        "check_packed_sequences",
        "check_an_rnn_in_a_loop",
    ):
        yield Check("porting and checking", name, functools.partial(_with_flax, name, device))
    for optimizer in optimizers.IN_TORCH:
        yield Check(
            "optimizers and lookaheads", optimizer.name, functools.partial(_optimizer, optimizer, device)
        )
    for op in ops.CASES:
        yield Check("ops", op.id, functools.partial(_op, op, device))
