"""On bfloat16 and float16 weights, the steps have the bits of torch's on a CPU.

The gradients are passed as float32, so that the updates are too. `test_update_dtype.py` has narrower ones.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import jaxgrad
from jaxgrad import optim, parity, port, schedules
from parity_tests.helpers import assert_equal, normal, to_numpy
from parity_tests.optim.cases import BY_NAME, IN_TORCH, ids, run
from parity_tests.torch_helpers import tensor

pytestmark = pytest.mark.usefixtures("float32")
# Our float32 arithmetic may differ from torch's in its last bit, which now and then decides a rounding.
SHARE_WITH_TORCHS_BITS = 0.98
ELEMENTWISE = [case for case in IN_TORCH if case.elementwise]
both_dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


class WithFloat32Scalars(TorchDispatchMode):
    """Compute each operation with a number in float32, and round its result once.

    CUDA's foreach kernels do that. On a CPU, some first round the number to half precision.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name.removeprefix("_foreach_").rstrip("_") not in ("add", "mul", "div"):
            return func(*args, **kwargs or {})
        wide = tree_map(lambda x: x.float() if isinstance(x, torch.Tensor) else x, args)
        result = func(*wide, **kwargs or {})
        if not name.endswith("_"):
            return tree_map(lambda new, old: new.to(old.dtype), result, args[0])
        tree_map(lambda old, new: old.copy_(new), args[0], wide[0])
        return None if name.startswith("_foreach") else args[0]


def share_equal(ours, theirs):
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    return np.concatenate([np.ravel(to_numpy(a) == to_numpy(b)) for a, b in pairs]).mean()


def numbers(dtype, steps=100, size=1024):
    """Weights of the sizes that models have, and gradients with a drift."""
    weights = normal(0, size) * np.logspace(-2, 0, size)
    grads = (normal(1, (steps, size)) + normal(2, size) / 4) / 2
    return weights.astype(dtype), grads.astype(dtype)


def torch_steps(optimizer, weight, grads, before_step=lambda: None):
    for grad in grads:
        weight.grad = tensor(grad)
        if isinstance(optimizer, torch.optim.SparseAdam):
            weight.grad = weight.grad.to_sparse()
        before_step()
        optimizer.step()
    return weight


def options_in(case, options, dtype):
    takes_eps = case.name not in ("sgd", "rprop", "asgd")
    return options | ({"eps": 1e-3} if takes_eps and dtype == "float16" else {})


@pytest.mark.versions
@pytest.mark.sampled(5)
@both_dtypes
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("case", ELEMENTWISE, ids=ids)
def test_the_default_step_has_the_bits_of_torchs_foreach_step(case, is_full, dtype):
    weights, grads = numbers(dtype)
    options = options_in(case, case.full if is_full else {}, dtype)
    if case.name == "sgd" and is_full and dtype == "float16":
        options |= {"nesterov": True, "dampening": 0}
    theirs = tensor(weights, True)
    is_sparse = case.name == "sparse_adam"
    original = getattr(torch.optim, case.torch_name)(
        [theirs], **options, **{} if is_sparse else {"foreach": True}
    )
    with contextlib.nullcontext() if is_sparse else WithFloat32Scalars():
        torch_steps(original, theirs, grads)
    ours, state = run(getattr(optim, case.name)(**options), weights, grads.astype("float32"))
    assert ours.dtype == dtype and share_equal(ours, theirs) >= SHARE_WITH_TORCHS_BITS
    for key, slot in state.slots.items():
        assert share_equal(slot, original.state[theirs][key]) >= SHARE_WITH_TORCHS_BITS, key


EXACT_SCALARS = {"lr": 2**-7, "weight_decay": 2**-3}


@pytest.mark.sampled(3)
@both_dtypes
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("name", ["adam", "adamw", "sgd", "adagrad"])
def test_a_resumed_run_takes_the_kind_of_step_that_torch_took(name, fused, dtype):
    """The half dtypes hold these scalars exactly, so torch's own CPU kernels are the oracle."""
    # torch 2.13's fused SGD leaves a half-precision parameter of 16 or more elements unchanged on a CPU.
    weights, grads = numbers(dtype, size=15 if name == "sgd" and fused else 1024)
    options = EXACT_SCALARS | ({"momentum": 0.875} if name == "sgd" else {"eps": 2**-10})
    theirs = tensor(weights, True)
    original = getattr(torch.optim, BY_NAME[name].torch_name)([theirs], **options, fused=fused)
    torch_steps(original, theirs, grads[:10])
    tx, state, params = port.from_torch(original, {"w": theirs})
    ours, _ = run(tx, params, {"w": grads[10:].astype("float32")}, state)
    assert share_equal(ours, torch_steps(original, theirs, grads[10:])) >= SHARE_WITH_TORCHS_BITS


@pytest.mark.slow
def test_steps_without_jit_and_packed_ones_and_their_previews_have_torchs_bits():
    weights, grads = numbers("bfloat16", 30)
    theirs = tensor(weights, True)
    torch_steps(torch.optim.AdamW([theirs], 1e-2, weight_decay=0.5), theirs, grads)
    tx, params = optim.adamw(1e-2, weight_decay=0.5, foreach=True), list(jnp.asarray(weights).reshape(2, -1))
    state = tx.init(params)
    for grad in grads:
        grad = list(grad.reshape(2, -1).astype("float32"))
        preview = jaxgrad.calc_delta_theta(tx, grad, state, params)
        updates, state = tx.update(grad, state, params)
        assert_equal(preview, updates)
        params = optax.apply_updates(params, updates)
    assert share_equal(jnp.concatenate(params), theirs) >= SHARE_WITH_TORCHS_BITS


@pytest.mark.sampled(1)
@both_dtypes
def test_clipping_rounds_its_norm_as_torch_does(dtype):
    for seed in range(8):
        grads = [normal(seed, 40, dtype), normal(seed + 10, (7, 3), dtype)]
        leaves = [tensor(g, True) for g in grads]
        for leaf in leaves:
            leaf.grad = leaf.detach().clone()
        assert optim.grad_norm(grads) == torch.nn.utils.clip_grad_norm_(leaves, 0.7).item()
        assert_equal(optim.clip_grad_norm(0.7).update(grads, ())[0], [leaf.grad for leaf in leaves])


@pytest.mark.slow
def test_a_transformer_with_a_warm_up_and_an_average_has_torchs_weights_and_average():
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0).bfloat16()
    params = {name: jnp.asarray(to_numpy(p), jnp.bfloat16) for name, p in model.named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 30, 1))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    grads = {name: [] for name in params}
    for x in torch.randn(300, 4, 3, 16).bfloat16():
        optimizer.zero_grad()
        (model(x) - x.roll(1, 0)).square().sum().backward()
        for name, p in model.named_parameters():
            grads[name].append(to_numpy(p.grad))
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)

    warm_up = schedules.lambda_lr(1e-3, lambda step: jnp.minimum(step / 30, 1))
    tx = optax.chain(optim.adamw(warm_up), optim.ema(0.9))
    ours, state = run(tx, params, {name: np.array(g, "float32") for name, g in grads.items()})
    assert share_equal(ours, dict(model.named_parameters())) >= SHARE_WITH_TORCHS_BITS
    theirs = dict(average.module.named_parameters())
    assert share_equal(optim.averaged_params(state), theirs) >= SHARE_WITH_TORCHS_BITS


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_a_wider_state_computes_in_float32(name):
    weights, grads = numbers("bfloat16", 1)
    tx = getattr(optim, name)(0.01, weight_decay=0.1, state_dtype=jnp.float32)
    wide = weights.astype(np.float32)
    assert_equal(*(tx.update(grads[0].astype("float32"), tx.init(w), w)[0] for w in (weights, wide)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("last", [optim.kahan_sum, lambda: optim.round_stochastically(jax.random.key(0))])
@pytest.mark.parametrize("name", ["adamw", "nadam"])
def test_small_steps_and_their_weight_decay_reach_the_next_link(name, last):
    """Each step is 1e-4 from the gradient and 1e-4 from the decay, and torch's would round both away."""
    options = {"weight_decay": 1.0} | ({"decoupled_weight_decay": True} if name == "nadam" else {})
    tx = getattr(optim, name)(1e-4, (0.5, 0.5), **options)
    weights, grads = np.ones(4096, "bfloat16"), np.ones((300, 4096), "bfloat16")
    assert (run(tx, weights, grads)[0] == 1).all()
    exact = run(tx, weights.astype("float32"), grads)[0].mean()
    ours = run(optax.chain(tx, last()), weights, grads)[0].mean(dtype="float32")
    assert abs(ours - exact) <= 2**-9  # That is half the spacing of these weights.


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "last", [optax.identity, optim.kahan_sum, lambda: optim.round_stochastically(jax.random.key(0))]
)
def test_infinite_weights_stay_so(last, dtype):
    weights = np.array([-np.inf, np.inf], dtype)
    ours, state = run(optax.chain(optim.adamw(0.1), last(), optim.ema()), weights, np.ones((3, 2), dtype))
    assert_equal([ours, optim.averaged_params(state)], [weights] * 2)
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state))


@pytest.mark.sampled(1)
@both_dtypes
@pytest.mark.parametrize("case", ELEMENTWISE, ids=ids)
def test_derivatives_are_finite_at_zero_gradients_and_at_a_rate_of_zero(case, dtype):
    weights, grads = numbers(dtype, 7, 8)

    def last_update(rate, grads):
        tx = case.make(**options_in(case, {"lr": rate}, dtype))
        params, state = run(tx, weights, grads[:-1])
        return jaxgrad.calc_delta_theta(tx, grads[-1], state, params, detach_dt=False).sum()

    slopes = jax.jit(jax.grad(last_update, (0, 1)))
    for rate in (0.0, 1e-3):
        by_rate, by_grads = slopes(rate, grads * (np.arange(8) > 2).astype(dtype))
        assert np.isfinite(by_rate) and np.isfinite(by_grads).all()


@pytest.mark.sampled(1)
@both_dtypes
@pytest.mark.parametrize("name", ["adamw", "sgd", "nadam", "radam", "asgd", "rmsprop"])
def test_the_checker_decides_a_step_in_half_precision(name, dtype):
    case = BY_NAME[name]
    options = options_in(case, {"lr": 0.01}, dtype)
    recording = parity.record_optimizer(
        lambda params: getattr(torch.optim, case.torch_name)(params, **options), dtype=dtype, steps=8
    )
    make = getattr(optim, name)
    assert parity.replay(recording, make(**options)).verdict == "pass"
    assert parity.replay(recording, make(**options | {"lr": 0.0102})).verdict == "fail"
