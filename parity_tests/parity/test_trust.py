"""Code that misleads a twin gets a true verdict all the same, and a check leaves the process as it was."""

import signal
import sys
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax.sharding import PartitionSpec as P
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

import jaxgrad
from jaxgrad import parity, port
from jaxgrad.parity._float64.operators import plain_attention
from parity_tests.helpers import assert_close, assert_equal, normal

pytestmark = pytest.mark.usefixtures("float32")
X = 3 * normal(0, (4, 6), "float32")
WITH_INF = np.where(np.eye(4, 6), np.float32(np.inf), X)
NEARLY_SINGULAR = np.diag(np.float32([1, 2, 1e-9]))
BIG = 1.5 * 2**23  # Adding and subtracting it rounds a float32 to an integer.
stop = jax.lax.stop_gradient


def through_numpy(x):
    out = x.detach().clone()
    out.numpy()[:2] *= 2
    return x + out


def into_empty_memory(x):
    out = torch.empty_like(x)
    np.sin(x.detach().numpy(), out=out.numpy())
    return x * out


def sorted_in_place(x):
    out = x.detach().clone()
    out.numpy().sort()
    return x * out


LABELS = np.array([[1, 2, 1], [2, 1, 2]])


def ctc(x):
    return optax.ctc_loss(x.reshape(2, 4, 3), jnp.zeros((2, 4)), LABELS, jnp.array([[0.0, 0, 0], [0, 0, 1]]))


# name: (torch, the right port, a wrong one, the input)
MISLEADING = {
    "NumPy writes a part": (
        through_numpy,
        lambda x: x + stop(x.at[:2].multiply(2)),
        lambda x: x + stop(x),
        X,
    ),
    "a kernel fills new memory": (
        into_empty_memory,
        lambda x: x * stop(jnp.sin(x)),
        lambda x: x * stop(jnp.cos(x)),
        X,
    ),
    "NumPy only reorders": (sorted_in_place, lambda x: x * stop(jnp.sort(x)), lambda x: x * stop(x), X),
    "apply_": (
        lambda x: x * x.detach().clone().apply_(abs),
        lambda x: x * stop(abs(x)),
        lambda x: x * stop(x),
        X,
    ),
    "ctc_loss' lengths": (
        lambda x: F.ctc_loss(
            x.view(2, 4, 3).log_softmax(-1).transpose(0, 1), torch.tensor(LABELS), (4, 4), (3, 2)
        ),
        lambda x: (ctc(x) / jnp.array([3, 2])).mean(),
        lambda x: ctc(x).mean(),
        X,
    ),
    "rounding by adding": (lambda x: (x + BIG - BIG).detach(), lambda x: stop(jnp.round(x)), stop, X),
    "the same on int8's range": (
        lambda x: (x + BIG - BIG).detach(),
        lambda x: stop(jnp.round(x)),
        stop,
        20 * X,
    ),
    "the port rounds by adding": (
        lambda x: x.round().detach(),
        lambda x: stop(jax.lax.optimization_barrier(x + BIG) - BIG),
        lambda x: stop(jax.lax.optimization_barrier(x + BIG / 2) - BIG / 2),
        X,
    ),
    "nan_to_num": (torch.nan_to_num, jnp.nan_to_num, lambda x: jnp.nan_to_num(x, posinf=1e30), WITH_INF),
    "pinv's cutoff": (
        lambda x: torch.linalg.pinv(x.detach()),
        lambda x: jnp.linalg.pinv(stop(x)),
        lambda x: jnp.linalg.inv(stop(x)),
        NEARLY_SINGULAR,
    ),
}


@pytest.mark.sampled(4)
@pytest.mark.versions
@pytest.mark.parametrize("name", MISLEADING)
def test_a_twin_that_is_another_function_does_not_decide(name):
    torch_fn, right, wrong, x = MISLEADING[name]
    recording = parity.record(torch_fn, x)
    assert parity.replay(recording, right).verdict == "pass"
    # A port that has the twin's formula cannot be told from one that merely keeps more digits.
    is_the_twin = wrong is stop or name == "pinv's cutoff"
    assert parity.replay(recording, wrong).verdict == ("inconclusive" if is_the_twin else "fail")


def in_shard_map(fn):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))


def through_a_ref(fn):
    def wrapped(x):
        ref = jax.new_ref(jnp.zeros_like(x))
        ref[...] += fn(x)
        return ref[...]

    return wrapped


def with_custom_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (fn(x), x), lambda x, g: jax.vjp(fn, x)[1](g))
    return wrapped


@pytest.mark.sampled(2)
@pytest.mark.versions
@pytest.mark.parametrize(
    ("wrap", "flag"),
    [
        (in_shard_map, None),
        (through_a_ref, None),
        (jax.checkpoint, "jax_remat3"),
        (with_custom_vjp, "jax_custom_vjp3"),
    ],
)
def test_jaxs_newer_primitives_are_widened(wrap, flag):
    """Only float64 can tell these two ports apart in bfloat16."""
    recording = parity.record(lambda x: x.sin() * 3, X.astype(jnp.bfloat16))
    before = flag and jax.config.values[flag]
    try:
        if flag:
            jax.config.update(flag, True)
        right = parity.replay(recording, wrap(lambda x: jnp.sin(x) * 3))
        wrong = parity.replay(recording, wrap(lambda x: jnp.sin(x) * 3 + x / 4096))
    finally:
        if flag:
            jax.config.update(flag, before)
    assert (right.verdict, right.notes) == ("pass", []), right
    assert (wrong.verdict, wrong.failures[0].question) == ("fail", "formula"), wrong


def test_a_cast_to_float8_is_part_of_the_formula():
    def original(x):
        return x.to(torch.float8_e4m3fn).float()

    assert parity.check(original, lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype), X, order=0).ok
    wrong = parity.check(original, lambda x: x.astype(jnp.float8_e5m2).astype(x.dtype), X, order=0)
    assert wrong.failures[0].question == "formula"
    right = parity.check(original, lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype), X, order=0)
    assert right.findings[0].question == "formula"


SCALE = 3072**0.5  # 55.4256, and 55.5 in bfloat16.


@pytest.mark.parametrize(
    ("torch_fn", "jax_fn", "who"),
    [
        (lambda x: x * SCALE, lambda x: x * jnp.asarray(SCALE, x.dtype), "JAX"),
        (lambda x: x / SCALE, lambda x: x / SCALE, "JAX"),
        (
            lambda x: x * torch.tensor(SCALE, dtype=x.dtype),
            lambda x: (x.astype("f4") * SCALE).astype(x.dtype),
            "torch",
        ),
        (lambda x: x * SCALE, lambda x: (x.astype("f4") * SCALE).astype(x.dtype), None),
        (lambda x: x * torch.tensor(SCALE, dtype=x.dtype), lambda x: x * SCALE, None),
    ],
)
def test_a_constant_that_one_side_rounds_is_reported(torch_fn, jax_fn, who, tmp_path):
    parity.record(torch_fn, X.astype(jnp.bfloat16), order=0).save(tmp_path / "file")
    notes = parity.replay(tmp_path / "file", jax_fn).notes
    assert len(notes) == bool(who), notes
    assert all(note.startswith(f"{who} has the constant 55.5 ") and "55.4256" in note for note in notes)


def test_an_input_without_a_gradient_is_listed():
    x, y, w = np.random.default_rng(0).random((3, 4, 5), np.float32)

    def weighted(x, y, w):
        return (w * optax.sigmoid_binary_cross_entropy(x, y)).mean()

    report = parity.check(F.binary_cross_entropy_with_logits, weighted, x, y, w, order=2)
    assert report.verdict == "pass" and ["inputs[2]" in line for line in report.unchecked] == [True], report
    wrong = parity.check(F.binary_cross_entropy_with_logits, lambda x, y, w: weighted(x, stop(y), w), x, y, w)
    assert wrong.failures[0].name == "grad(inputs[1])"


def test_an_error_in_the_function_itself_is_raised():
    with pytest.raises(RuntimeError, match="size"):
        parity.check(lambda x: x @ x.sum(1), jnp.sin, X)


class Around(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fc, self.fn = torch.nn.Linear(6, 16), fn

    def forward(self, x):
        return self.fn(self.fc(x))


class FlaxAround(nnx.Module):
    def __init__(self, fn):
        self.fc, self.fn = nnx.Linear(6, 16, rngs=nnx.Rngs(0)), fn

    def __call__(self, x):
        return self.fn(self.fc(x))


def flex(y):
    return flex_attention(*[y[None, None]] * 3, score_mod=lambda score, b, h, i, j: score + (i - j))[0, 0]


def biased_attention(y, slope=1):
    return jax.nn.softmax(y @ y.T / 4 + slope * (jnp.arange(4)[:, None] - jnp.arange(4))) @ y


@pytest.mark.versions
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # torch 2.11's cond.
@pytest.mark.parametrize(
    ("torch_fn", "right", "wrong"),
    [
        (
            lambda y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)),
            lambda y: jnp.where(y.sum() > 0, jnp.sin(y), jnp.cos(y)),
            lambda y: jnp.where(y.sum() < 0, jnp.sin(y), jnp.cos(y)),
        ),
        (flex, biased_attention, lambda y: biased_attention(y, 1.001)),
    ],
    ids=["cond", "flex_attention"],
)
def test_operators_that_take_functions(torch_fn, right, wrong):
    torch.manual_seed(0)
    model = Around(torch_fn)
    for fn, verdict in ((right, "pass"), (wrong, "fail")):
        mapping = port.match(model, FlaxAround(fn))
        mapping.copy_weights()
        order = 0 if torch_fn is flex else 1  # On a CPU, torch has no gradient of flex_attention.
        report = parity.check_model(mapping, X / 3, modes=("eval",), order=order)
        assert report.verdict == verdict, report
        assert not any("raised" in line for line in report.unchecked + report.notes), report


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_element_is_not_failed_on_torchs_luck(dtype):
    """Far out on the curve, both frameworks lose most digits of the gradient."""
    for x in np.linspace(1.5, 7 if dtype == "float32" else 2.7, 12).astype(dtype):
        parity.check(torch.tanh, jnp.tanh, np.array(x), cotangents=np.ones((), dtype)).assert_ok()


def test_one_element_that_loses_its_digits_still_fails():
    report = parity.check(
        torch.sin, lambda x: jnp.sin(jax.lax.optimization_barrier(x + 3e4) - 3e4), np.array(0.7123, "f4")
    )
    assert report.failures[0].question == "precision"


@pytest.mark.slow
def test_a_right_half_precision_loss_never_fails():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.SiLU(), torch.nn.Linear(32, 10))
    options = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
    net = nnx.Sequential(nnx.Linear(16, 32, **options), nnx.silu, nnx.Linear(32, 10, **options))
    mapping, optimizer = port.match(model, net), torch.optim.AdamW(model.parameters())
    rng = np.random.default_rng(0)

    def torch_loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(model(batch[0]), batch[1])

    def flax_loss(net, batch):
        return optax.softmax_cross_entropy_with_integer_labels(net(batch[0]).astype("f4"), batch[1]).mean()

    batches = [(rng.standard_normal((32, 16), np.float32), rng.integers(0, 10, 32)) for _ in range(50)]
    resumed = port.resume(mapping, optimizer)
    parity.check_training(mapping, optimizer, resumed, torch_loss, flax_loss, batches).assert_ok()


class Normed(eqx.Module):
    norm: eqx.nn.BatchNorm


def normed(pair, x):
    net, state = pair
    return jax.vmap(net.norm, (0, None), (0, None), axis_name="batch")(x, state)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("momentum", "faults"), [(0.9, ["running_var"]), (0.1, ["momentum"])])
def test_equinoxs_batch_norm(momentum, faults):
    model = torch.nn.ModuleDict({"norm": torch.nn.BatchNorm1d(6)})
    model.norm(torch.tensor(X))
    pair = eqx.nn.make_with_state(Normed)(eqx.nn.BatchNorm(6, "batch", momentum=momentum, mode="batch"))
    mapping = port.match(model, pair)
    net, state = mapping.copy_weights()
    assert_equal(state.get(net.norm.batch_state_index), (model.norm.running_mean, model.norm.running_var))
    report = parity.check_model(mapping, X, torch_fn=lambda m, x: m.norm(x), flax_fn=normed)
    # Equinox's running variance is biased, which is a true difference.
    assert [failure.what.split()[0] for failure in report.failures] == faults, report
    _, state = normed((net, state), X)
    mean, variance = state.get(net.norm.batch_state_index)
    served, _ = normed((eqx.nn.inference_mode(net), state), X)
    assert_close(served, (X - mean) / np.sqrt(variance + 1e-5), 1e-6)


def test_a_setting_that_changes_no_output_here_is_still_compared():
    mapping = port.match(torch.nn.BatchNorm1d(6), jaxgrad.nn.BatchNorm(6, momentum=0.2))
    assert parity.check_model(mapping, X, modes=("eval",)).failures[0].what == "momentum"


def torch_settings():
    backends = torch.backends
    return (
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        (backends.mkldnn.enabled, backends.cudnn.enabled, backends.cuda.flash_sdp_enabled()),
        torch.get_rng_state().tolist(),
        torch._C._len_torch_dispatch_stack(),
        len(torch.nn.modules.module._global_forward_hooks),
    )


@pytest.fixture
def heeding_ctrl_c():
    """A process that a shell has started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.sampled(5)
@pytest.mark.usefixtures("heeding_ctrl_c")
@pytest.mark.parametrize("function", ["restore", "_settle", "detach", "leave_mode", "enable_backend"])
@pytest.mark.parametrize("call", [1, 4])
def test_ctrl_c_during_the_undoing_leaves_all_as_it_was(function, call):
    model = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.BatchNorm1d(4)).eval()
    mapping = port.match(model, nnx.Sequential(nnx.Linear(6, 4, rngs=nnx.Rngs(0)), jaxgrad.nn.BatchNorm(4)))
    weights, settings, calls = {k: x.clone() for k, x in model.state_dict().items()}, torch_settings(), []

    def interrupt(frame, event, arg):
        if frame.f_code.co_name == function and "jaxgrad" in frame.f_code.co_filename:
            calls.append(function)
            if len(calls) == call:
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        sys.settrace(interrupt)
        parity.check_model(mapping, X, modes=("train",))
    assert_equal(dict(model.state_dict()), weights)
    assert torch_settings() == settings and not model.training
    assert all(p.grad is None for p in model.parameters()) and not model[0]._forward_hooks


def test_two_threads():
    settings, verdicts = torch_settings(), []

    def job():
        for _ in range(3):
            verdicts.append(parity.check(lambda x: torch.tanh(x * torch.ones(6)), jnp.tanh, X).verdict)

    threads = [threading.Thread(target=job) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert verdicts == ["pass"] * 6 and torch_settings() == settings


def test_an_rnn_in_eval_mode_runs_without_cudnn():
    lstm, seen = torch.nn.LSTM(6, 2).eval(), []
    lstm.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cudnn.enabled))
    parity.record(lambda x: lstm(x)[0], X, cotangents=np.ones((4, 2)))
    assert seen and not any(seen) and torch.backends.cudnn.enabled


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.3, "attn_mask": torch.eye(5).double()}])
def test_the_stand_in_for_a_gpus_attention_kernels(options):
    shapes = {"query": (2, 4, 5, 8), "key": (2, 2, 5, 8), "value": (2, 2, 5, 8)}
    given = {
        name: torch.tensor(normal(i, shape), requires_grad=True)
        for i, (name, shape) in enumerate(shapes.items())
    }
    expected = F.scaled_dot_product_attention(**given, **options, enable_gqa=True)
    grad = torch.tensor(normal(9, expected.shape))
    assert_close(plain_attention(given | options, [expected]), [expected], 1e-13)
    grads = torch.autograd.grad(expected, list(given.values()), grad)
    assert_close(plain_attention(given | options | {"grad_out": grad}, grads), grads, 1e-13)
