"""`check` and `check_optimizer`: right ports pass, planted faults are named."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.nn import functional as F
from torch.optim import lr_scheduler

import jaxgrad
import torch_ref
from jaxgrad import optim, parity, schedules
from parity_tests.helpers import normal
from parity_tests.optim.cases import IN_TORCH, ids
from parity_tests.port.cnn import KINKS


def layer_norm(x, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + eps)


WEIGHT = normal(99, (32, 32), "float32")
RIGHT = {
    "mlp": (
        lambda x, w: F.gelu(x @ w) @ w,
        jax.jit(lambda x, w: jax.nn.gelu(x @ w, approximate=False) @ w),
        [(8, 32), (32, 32)],
    ),
    "norm": (lambda x: F.layer_norm(x, (32,)), jax.jit(layer_norm), [(8, 32)]),
    "cancelling-sum": (lambda x: x.sin().sum(), jax.jit(lambda x: jnp.sin(x).sum()), [(5000,)]),
    "attention": (
        F.scaled_dot_product_attention,
        jax.jit(lambda q, k, v: jax.nn.softmax(q @ k.T / 4) @ v),
        [(6, 16)] * 3,
    ),
    "own-weights": (
        lambda x: (x @ torch.tensor(WEIGHT).to(x.dtype).clone()).tanh(),
        jax.jit(lambda x: jnp.tanh(x @ WEIGHT)),
        [(4, 32)],
    ),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("seed", range(20))
def test_right_ports_raise_no_alarm_over_20_seeds(name, dtype, seed, float32):
    torch_fn, jax_fn, shapes = RIGHT[name]
    inputs = [normal([seed, i], shape, dtype) for i, shape in enumerate(shapes)]
    parity.check(torch_fn, jax_fn, *inputs, order=2, probes=seed == 0, seed=seed).assert_ok()


def test_pytrees_integers_nan_complex_and_half_precision():
    def fn(lib, tree, rows, power):
        return {
            "z": (tree["z"][rows] ** power * lib.conj(tree["z"][0]), lib.abs(tree["z"])),
            "log": lib.log(tree["x"]),
            "n": rows + 1,
        }

    tree = {"z": normal(0, 4, "complex128"), "x": np.array([-1.0, 0.0, 2.0, np.inf])}
    report = parity.check(lambda *a: fn(torch, *a), lambda *a: fn(jnp, *a), tree, np.array([3, 3, 1]), 2)
    assert report.ok and {"grad(inputs[0]['z'])", "output['n']"} <= {f.name for f in report.findings}
    parity.check(lambda z: z * z.conj() * z, lambda z: z * z.conj() * z, tree["z"], order=2).assert_ok()
    parity.check(torch.tanh, jnp.tanh, normal(0, 50, "bfloat16")).assert_ok()


X = normal(0, (6, 6), "float32")
stop = jax.lax.stop_gradient


@jax.custom_vjp
def halved_once(x):
    return x


halved_once.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))
WRONG = {
    "one-percent-of-1e-9": (lambda x: x * 1e-9, lambda x: x * 1.01e-9, "output", "times 1.01"),
    "gelu": (F.gelu, jax.nn.gelu, "output", ""),
    "layer-norm-eps": (lambda x: F.layer_norm(x, (6,)), lambda x: layer_norm(x, 1e-6), "output", ""),
    "transposed": (lambda x: x, lambda x: x.T, "output", "transpose"),
    "shape": (lambda x: x.sum(0), lambda x: x.sum(0, keepdims=True), "output", "shape"),
    "dtype": (lambda x: x, lambda x: x.astype(jnp.float16), "output", "dtype"),
    "structure": (lambda x: (x, x), lambda x: (x,), "output[1]", "only torch"),
    "nan": (torch.sqrt, lambda x: jnp.sqrt(jnp.abs(x)), "output", "nan"),
    "detached": (lambda x: x * x, lambda x: x * stop(x), "grad(inputs[0])", "times 0.5"),
    "one-sign": (
        lambda x: torch_ref.lower_bound(x[0, 0], 9.0),
        lambda x: jaxgrad.clip(x[0, 0], 9.0, None),
        "grad(inputs[0])",
        "",
    ),
    "second-order": (lambda x: torch_ref.scaled_gradient(x, 0.5), halved_once, "grad2(inputs[0])", "times 2"),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", WRONG)
def test_faults_are_named(name):
    torch_fn, jax_fn, where, detail = WRONG[name]
    report = parity.check(torch_fn, jax_fn, X, order=2 if name == "second-order" else 1)
    assert report.verdict == "fail"
    assert report.failures[0].name == where and detail in report.failures[0].detail


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", KINKS)
@pytest.mark.parametrize("shape", [(), (40,)])
def test_probes_find_the_kinks_that_random_inputs_miss(name, shape):
    torch_fn, right, obvious = KINKS[name]
    x = normal(0, shape, "float32")
    assert parity.check(torch_fn, obvious, x).ok and parity.check(torch_fn, right, x, probes=True).ok
    assert parity.check(torch_fn, obvious, x, probes=True).failures[0].name == "grad(inputs[0])"


def test_a_bias_in_torchs_own_rounding_is_no_fault():
    """Each small term is lost in torch's running sum, however the inputs are jittered."""
    x = np.float32([1.1, *[5e-8] * 400])
    assert parity.check(sum, lambda x: x[0] + x[1:].sum(), x, order=0).ok
    assert parity.check(sum, lambda x: x[0] + 20 * x[1:].sum(), x, order=0).verdict == "fail"


@pytest.mark.parametrize("limits", [(0, None), (None, 0)])
def test_a_fault_that_only_one_sign_of_the_cotangent_shows(limits):
    report = parity.check(torch.clone, lambda x: jaxgrad.clip_gradient(x, *limits), np.ones(1))
    assert {failure.name for failure in report.failures} == {"grad(inputs[0])"}


def test_probes_find_ties():
    report = parity.check(lambda x: x.max(0).values, lambda x: x.max(0), normal(0, 30), probes=True)
    assert "kinks" in report.failures[0].what


def test_a_tolerance_overrides():
    assert parity.check(F.gelu, jax.nn.gelu, X, tolerance=1e-2).ok


@pytest.mark.slow
@pytest.mark.parametrize("case", IN_TORCH, ids=ids)
def test_our_optimizers_pass(case):
    parity.check_optimizer(
        lambda p: getattr(torch.optim, case.torch_name)(p, **case.full), case.make(), missing=True
    ).assert_ok()


@pytest.mark.slow
def test_optaxs_adam_passes_over_20_seeds_also_in_float32():
    for seed in range(20):
        params = {"w": normal(seed, (4, 3), "float32")} if seed % 2 else None
        parity.check_optimizer(
            torch.optim.Adam, optax.adam(1e-3), params=params, seed=seed, steps=10
        ).assert_ok()


def one_cycle(params):
    optimizer = torch.optim.AdamW(params)
    return optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, 30)


def clipped(params):
    torch.nn.utils.clip_grad_norm_(params, 0.5)


def global_count():
    """Skips a missing gradient, but corrects its bias with the number of all steps."""
    adam = optim.adam()

    def update(grads, state, params, active):
        return adam.update(
            grads, state._replace(step=jnp.full_like(state.step, state.count)), params, active=active
        )

    return optax.GradientTransformationExtraArgs(adam.init, update)


CYCLE = schedules.one_cycle_lr(0.1, 30)
BETAS = (CYCLE.momentum, 0.999)
TRAPS = {
    "None as zero": (torch.optim.Adam, optax.adam(1e-3), {"missing": True}, (2, "rare")),
    "one step count": (torch.optim.Adam, global_count(), {"missing": True}, (3, "rare")),
    "schedule off by one": (one_cycle, optim.adamw(lambda t: CYCLE(t + 1), BETAS), {}, (1, "weight")),
    "beta1 not cycled": (one_cycle, optim.adamw(lambda step: CYCLE(step), (0.95, 0.999)), {}, (2, "weight")),
    "optax's one cycle": (
        one_cycle,
        optim.adamw(optax.cosine_onecycle_schedule(30, 0.1), BETAS),
        {"tolerance": 1e-5},
        (2, "weight"),
    ),
    "clipping without 1e-6": (
        torch.optim.SGD,
        optax.chain(optax.clip_by_global_norm(0.5), optim.sgd()),
        {"before_step": clipped},
        (1, "weight"),
    ),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", TRAPS)
def test_optimizer_traps_name_the_first_step_and_tensor(name):
    make, tx, options, where = TRAPS[name]
    first = parity.check_optimizer(make, tx, **options).failures[0]
    assert (first.step, first.name) == where


@pytest.mark.slow
def test_the_same_without_the_traps():
    tx = optax.chain(optim.clip_grad_norm(0.5), optim.adamw(CYCLE, BETAS))
    parity.check_optimizer(one_cycle, tx, before_step=clipped, missing=True).assert_ok()
