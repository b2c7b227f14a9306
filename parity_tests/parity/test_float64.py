"""Getting float64 out of code that was not written for it, and saying so where that fails."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from jax import lax
from torch.nn import functional as F
from torch.optim import lr_scheduler

import jaxgrad
import torch_ref
from jaxgrad import optim, parity, schedules
from jaxgrad.parity._float64 import reference
from jaxgrad.parity._float64.interpreter import Interpreter
from jaxgrad.parity._judge.tolerances import Measuring
from parity_tests.helpers import normal
from parity_tests.ops.cases import CASES

pytestmark = pytest.mark.usefixtures("float32")
X, W = normal(0, (6, 8), "float32"), normal(1, (8, 8), "float32")
stop = lax.stop_gradient


def rms(x, eps):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps)


def in_place(x):
    y = x * 1
    y[:, ::2].mul_(3).add_(y[:, 1::2])
    return y.t().relu_()


def autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.gelu(x @ x.T).float()


def doubled(x):
    return lax.while_loop(lambda y: y < 10, lambda y: 2 * y, stop(x * x + 0.1))


# name: (torch, a right port, the input)
AWKWARD = {
    "casts inside": (lambda x: x.float().exp().to(x.dtype), lambda x: jnp.exp(x.astype("f")).astype(x.dtype), X.astype("bfloat16")),
    "float32 closure": (lambda x: x @ torch.tensor(W), lambda x: x @ W, X),
    "eps follows the dtype": (lambda x: F.rms_norm(x, (8,)), lambda x: rms(x, 2.0**-23), X * 3e-4),
    "eps follows it on both sides": (lambda x: F.rms_norm(x, (8,)), lambda x: rms(x, jnp.finfo(x.dtype).eps), X * 3e-4),
    "constants that bfloat16 confuses": (lambda x: 1 - 0.999 * x, lambda x: 1 - 0.999 * x, X.astype("bfloat16")),
    "views changed in place": (in_place, lambda x: jax.nn.relu(x.at[:, ::2].set(3 * x[:, ::2] + x[:, 1::2]).T), X),
    "autocast": (autocast, lambda x: jax.nn.gelu((h := x.astype("bfloat16")) @ h.T, False).astype("f"), X),
    "item": (lambda x: x * x.sum().item(), lambda x: x * stop(x.sum()), X),
    "cond and remat": (lambda x: x.sin() if x.sum() > 0 else x.cos(), jax.checkpoint(lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)), X),
    "while under vmap": (lambda x: ((y := x * x + 0.1) * 2 ** (10 / y).log2().ceil()).detach(), jax.vmap(jax.vmap(doubled)), X),
    "bits": (lambda x: x.view(torch.int32).view(torch.float32) + x, lambda x: stop(x).view("i").view("f") + x, X),
    "branches on values": (lambda x: x[x > 0].log(), lambda x: jnp.log(x[x > 0]), X),
    "callback": (lambda x: x.detach().sin(), lambda x: jax.pure_callback(np.sin, x, stop(x)), X),
    "zero by cancellation": (lambda x: x.softmax(-1).sum(), lambda x: jax.nn.softmax(x).sum(), X),
    "confident": (lambda x: x.log_softmax(-1)[:, 0].mean(), lambda x: jax.nn.log_softmax(x)[:, 0].mean(), X + 14 * np.eye(8, dtype="f")[0]),
}  # fmt: skip


@pytest.mark.versions
@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_code_passes_and_a_factor_of_1_001_fails(name):
    torch_fn, port, x = AWKWARD[name]
    recording = parity.record(torch_fn, x)
    parity.replay(recording, port).assert_ok()
    assert parity.replay(recording, lambda x: 1.001 * port(x)).verdict == "fail"


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_our_own_ops_pass(case):
    parity.check(lambda x: case.call(torch_ref, x, 0.7), lambda x: case.call(jaxgrad, x, 0.7), X).assert_ok()


def test_an_eps_that_is_right_only_in_float64_fails():
    assert parity.check(lambda x: F.rms_norm(x, (8,)), lambda x: rms(x, 2.0**-52), X * 3e-4).verdict == "fail"


def test_an_input_on_a_threshold_that_float32_rounds():
    x = np.float32([0.1, 0.3, -0.7])
    assert parity.check(lambda x: x * (x > 0.1), lambda x: x * (x > 0.1), x).ok
    assert parity.check(lambda x: x * (x > 0.1), lambda x: x * (x >= 0.1), x).verdict == "fail"


def test_a_branch_that_rounding_flips_is_no_imprecision():
    x = np.float32([1, 2.0**-25, -1])
    report = parity.check(
        lambda x: (x[0] + x[2] + x[1]).relu() + 1, lambda x: jax.nn.relu(x[0] + x[1] + x[2]) + 1, x
    )
    assert report.ok, report


@pytest.mark.parametrize(("loosened", "verdict"), [(1, "fail"), (100, "pass")])
def test_the_nudge_cannot_be_loosened_a_hundredfold(loosened, verdict, monkeypatch):
    monkeypatch.setattr(Measuring, "NUDGE", loosened * Measuring.NUDGE)
    x = np.linspace(1e6, 2e6, 50)
    assert parity.check(torch.sin, lambda x: jnp.sin(x + 1e-4), x, order=0).verdict == verdict


def test_a_failure_says_which_question():
    formula = parity.check(F.relu, jax.nn.leaky_relu, X.astype("bfloat16")).failures[0]
    precision = parity.check(torch.tanh, lambda x: jnp.tanh(x.astype("bfloat16")).astype("f"), X).failures[0]
    assert formula.question == "formula" and "formula differs" in str(formula)
    assert precision.question == "precision" and "computes in bfloat16" in str(precision)


def test_the_users_matrix_precision_is_kept():
    """A CPU multiplies in float32 whatever it is asked, so the port imitates an accelerator."""

    def matmul(a, b):
        dtype = jax.config.jax_default_matmul_precision
        return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type="float32")

    with jax.default_matmul_precision("bfloat16"):
        assert parity.check(torch.matmul, matmul, X, W).failures[0].question == "precision"


def test_no_setting_is_left_changed():
    def settings():
        flags = torch.get_default_dtype(), torch.backends.mkldnn.enabled, torch.get_rng_state().tolist()
        return dict(jax.config.values), jnp.ones(1).dtype, flags

    before = settings()
    parity.check(torch.tanh, jnp.tanh, X.astype(float)).assert_ok()
    parity.check_optimizer(torch.optim.SGD, optim.sgd(), steps=2).assert_ok()
    assert settings() == before


def test_without_float64_the_report_says_so_and_half_precision_is_inconclusive(monkeypatch, search_errors):
    def no_cpu(*_):
        raise RuntimeError("Unknown backend cpu")

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert not parity.check(torch.tanh, jnp.tanh, X).notes  # The host has float64.
    monkeypatch.setattr(jax, "devices", no_cpu)
    report = parity.check(torch.tanh, jnp.tanh, X)
    assert report.ok and "real dtype" in report.notes[0]
    assert parity.check(torch.tanh, lambda x: 1.001 * jnp.tanh(x), X).verdict == "fail"
    report = parity.check(torch.tanh, lambda x: 1.01 * jnp.tanh(x), X.astype("bfloat16"))
    assert (report.verdict, report.ok, report.failures) == ("inconclusive", False, [])
    with pytest.raises(AssertionError, match=r"(?s)INCONCLUSIVE.*wider inputs"):
        report.assert_ok()
    # The search for a line needs float64 too, and says what is missing.
    assert all("needs JAX's CPU device" in str(error) for error in search_errors)
    search_errors.clear()


def test_a_slip_of_ours_in_a_float64_run_is_logged_and_the_ports_own_error_is_not(monkeypatch, search_errors):
    def only_float32(x):
        return {np.dtype("float32"): jnp.tanh}[x.dtype](np.asarray(x))

    assert "does not run in float64" in " ".join(parity.check(torch.tanh, only_float32, X, order=0).notes)
    assert not search_errors
    monkeypatch.delattr(Interpreter, "_in_float64")
    assert "does not run in float64" in " ".join(parity.check(torch.tanh, jnp.tanh, X, order=0).notes)
    assert {type(error) for error in search_errors} == {AttributeError}
    search_errors.clear()


def masked(x, mask):
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & mask, jnp.float32)


@pytest.mark.sampled(1)
@pytest.mark.versions
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_exact_gelu_and_copysign_have_a_float64(dtype):
    x = X.astype(jnp.dtype(dtype))
    for report in (
        parity.check(F.gelu, lambda x: jax.nn.gelu(x, approximate=False), x),
        parity.check(lambda x: torch.copysign(x * x, x), lambda x: jnp.copysign(x * x, x), x),
    ):
        assert report.ok and not report.notes, report
    wrong = parity.check(lambda x: F.gelu(x, approximate="tanh"), lambda x: jax.nn.gelu(x, False), x)
    assert wrong.failures[0].question == "formula" and not wrong.notes, wrong


def test_masking_bits_has_a_float64_unless_it_keeps_the_lowest():
    def eleven_bits(x):
        spacing = 2 ** (x.abs().log2().floor() - 10)
        return (x / spacing).trunc() * spacing

    # In float64 the sum lies just below a step of the mask, and rounded to float32 it lies on it.
    x = np.float32([1.5, 3.0, 5.3])
    report = parity.check(lambda x: eleven_bits(x - 1e-9), lambda x: masked(x - 1e-9, -(2**13)), x, order=0)
    assert report.ok and not report.notes, report
    assert parity.check(eleven_bits, lambda x: masked(x, -(2**14)), X, order=0).verdict == "fail"
    report = parity.check(lambda x: (x + 99).abs() - 99, lambda x: masked(x + 99, 2**31 - 1) - 99, X, order=0)
    assert report.ok and "own dtype" in report.notes[0]


def test_cotangents_are_independent_of_the_inputs_and_can_be_given():
    for seed in (0, 1):
        x = np.random.default_rng(seed).standard_normal((6, 8)).astype("f")
        report = parity.check(
            F.normalize, lambda x: stop(x / jnp.linalg.norm(x, axis=1)[:, None]), x, seed=seed
        )
        assert report.verdict == "fail"
    recording = parity.record(lambda x: {"y": x * x, "n": x.argmax()}, X, cotangents={"y": W[:6]})
    np.testing.assert_array_equal(recording.entries[-1].value, 2 * X * W[:6])
    for cotangents, message in [
        (W, "shape"),
        ([X, X], "one array for each"),
        (0 * X, "zero"),
        (X * np.inf, "finite"),
    ]:
        with pytest.raises(ValueError, match=f"^cotangents .*{message}"):
            parity.record(torch.tanh, X, cotangents=cotangents)


def test_probes_outside_the_domain_are_listed():
    report = parity.check(torch.asin, jnp.arcsin, X / 10, probes=True, order=0)
    assert report.ok and "times 2^10, which is outside its domain" in report.unchecked[-1]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_optimizers_in_lower_precision(dtype):
    recording = parity.record_optimizer(lambda p: torch.optim.AdamW(p, 2e-5, eps=1e-4), dtype=dtype, steps=6)
    parity.replay(recording, optim.adamw(2e-5, eps=1e-4)).assert_ok()
    for wrong in (optim.adam(2e-5, eps=1e-4), optim.adamw(2.02e-5, eps=1e-4), optax.set_to_zero()):
        assert parity.replay(recording, wrong).verdict == "fail"


@pytest.mark.slow
def test_muons_rate_is_resolved_and_its_shapes_are_named():
    recording = parity.record_optimizer(torch.optim.Muon, steps=4)
    assert parity.replay(recording, optim.muon()).ok
    assert parity.replay(recording, optim.muon(1.005e-3)).verdict == "fail"
    assert "not matrices" in recording.unchecked[0]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("ndim", [0, 1, 3, 4])
def test_a_rule_that_treats_one_rank_otherwise(ndim):
    decay = optax.add_decayed_weights(0.1, lambda params: jax.tree.map(lambda p: p.ndim != ndim, params))
    report = parity.check_optimizer(
        lambda p: torch.optim.SGD(p, weight_decay=0.1), optax.chain(decay, optim.sgd()), steps=2
    )
    assert report.verdict == "fail"


def test_labels_for_the_three_matrices_are_enough():
    tx = optax.partition({"a": optim.sgd(0.1), "b": optim.sgd()}, {"weight": "a", "faint": "b", "rare": "b"})
    report = parity.check_optimizer(
        lambda p: torch.optim.SGD([{"params": p[:1], "lr": 0.1}, {"params": p[1:]}]), tx
    )
    assert report.ok and "not matrices" in report.unchecked[0]


@pytest.mark.slow
def test_a_schedule_is_followed_past_its_milestones_or_the_report_says_how_far():
    def make(params):
        optimizer = torch.optim.SGD(params, 0.1)
        return optimizer, lr_scheduler.MultiStepLR(optimizer, [60, 5000])

    recording = parity.record_optimizer(make)
    assert parity.replay(recording, optim.sgd(0.1)).failures[0].step == 61
    report = parity.replay(recording, optim.sgd(schedules.multi_step_lr(0.1, [60])))
    assert report.ok and report.unchecked == [
        "the schedule after step 65: its next milestone is at step 5000, so pass steps=5005"
    ]


LAYOUTS = {
    "apart": lambda: (torch.tensor(X), torch.tensor(W[:6])),
    "transposed": lambda: (torch.tensor(X.T.copy()).t(), torch.tensor(W[:6].T.copy()).t()),
    "one buffer": lambda: torch.tensor(np.stack([X, W[:6]])).unbind(),
}
THIRDS = {
    "in place": lambda g: g.div_(3),
    "by rows": lambda g: [row.div_(3) for row in g],
    "out": lambda g: torch.div(g, 3, out=g),
    "foreach": lambda g: torch._foreach_div_([g], 3),
    "data": lambda g: setattr(g, "data", g / 3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("third", THIRDS)
def test_a_steps_tensors_keep_their_digits_however_they_are_written(layout, third):
    def step(io):
        with io.aside():
            weight, grad = LAYOUTS[layout]()
        if io.is_exact:  # As a watched loop does before its optimizer's step.
            io.shadows.adopt(weight, X.astype(float) + 1e-10, lazily=True)
            io.shadows.adopt(grad, is_nudged=False, lazily=True)
        weight.addcmul_(grad, grad)
        THIRDS[third](grad)
        weight.sub_(grad)
        return {"weight": io.read(weight)}

    found, grad = reference.measure(step)["weight"], W[:6].astype(float)
    assert not found.fallback_reason
    np.testing.assert_allclose(found.exact, X.astype(float) + 1e-10 + grad**2 - grad / 3, rtol=0, atol=1e-14)


@pytest.mark.versions
@pytest.mark.sampled(2)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("stride", "dilation", "groups"), [(2, 1, 1), (3, 2, 2)])
def test_a_convolution_and_its_gradients_keep_their_formula_in_float64(rank, stride, dilation, groups):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 4, *[7] * rank), np.float32)
    kernel = rng.standard_normal((6, 4 // groups, *[2] * rank), np.float32)

    def in_torch(x, kernel):
        return getattr(F, f"conv{rank}d")(x, kernel, None, stride, 2, dilation, groups)

    def in_jax(x, kernel):
        options = {"rhs_dilation": [dilation] * rank, "feature_group_count": groups}
        return lax.conv_general_dilated(x, kernel, [stride] * rank, [(2, 2)] * rank, **options)

    report = parity.check(in_torch, in_jax, x, kernel)
    assert report.ok and not report.notes, report
