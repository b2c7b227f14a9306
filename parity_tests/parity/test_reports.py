"""A report has every independent fault once, with the lines among which it lies, after little work."""

import concurrent.futures

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional as F
from torch.utils import _python_dispatch

from jaxgrad import parity, port
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (2, 6, 8), "float32")


def linear():
    return nnx.Linear(8, 8, rngs=nnx.Rngs(0))


def matched(model, net):
    mapping = port.match(model, net)
    mapping.copy_weights()
    return mapping


def stack(*activations):
    torch.manual_seed(0)
    theirs = [
        nn.Linear(8, 8),
        nn.LayerNorm(8),
        nn.Linear(8, 8),
        nn.GELU(),
        nn.Linear(8, 8),
        nn.LeakyReLU(0.2),
    ]
    norm = nnx.LayerNorm(8, epsilon=activations[0], rngs=nnx.Rngs(0))
    ours = [linear(), norm, linear(), activations[1], linear(), activations[2], linear()]
    return matched(nn.Sequential(*theirs, nn.Linear(8, 8)), nnx.Sequential(*ours))


def exact_gelu(x):
    return jax.nn.gelu(x, approximate=False)


def leaky(x):
    return jax.nn.leaky_relu(x, 0.2)


def test_three_faults_are_in_one_report_and_in_its_plot():
    report = parity.check_model(stack(1e-6, jax.nn.gelu, jax.nn.leaky_relu), X)
    names = ["1", "between 2 and 4", "between 4 and 6"]
    assert [failure.name for failure in report.failures] == names, report
    assert "gelu" in report.failures[1].fix and "0.2" in report.failures[2].fix
    assert not any("gradient" in finding.what for finding in report.findings)
    assert report.unchecked[0] == "the gradients of a forward pass that differs"
    ax = report.plot(matplotlib.figure.Figure().subplots())
    assert [label.get_text() for label in ax.get_xticklabels()] == names and len(ax.texts) == 3


def test_a_fault_in_every_layer_is_one_and_hides_no_other():
    def theirs(layers, x):
        for layer in layers:
            x = x + F.gelu(layer(x))
        return x.tanh()

    def ours(layers, x):
        for layer in layers.layers:
            x = x + jax.nn.silu(layer(x))
        return jnp.sin(x)

    mapping = matched(
        nn.Sequential(*(nn.Linear(8, 8) for _ in range(8))), nnx.Sequential(*(linear() for _ in range(8)))
    )
    report = parity.check_model(mapping, X, torch_fn=theirs, flax_fn=ours)
    assert [failure.jax_at.operation for failure in report.failures] == ["silu", "sin"], report


def test_one_cause_takes_at_most_12_lines():
    for report in (
        parity.check(F.silu, jax.nn.gelu, X),
        parity.check_model(stack(1e-5, jax.nn.silu, leaky), X),
    ):
        assert len(report.failures) == 1 and len(str(report).splitlines()) <= 12, report
        assert "backward" not in str(report)


def test_order_0_takes_no_gradient():
    mapping = stack(1e-5, lambda x: jax.lax.stop_gradient(exact_gelu(x)), leaky)
    report = parity.check_model(mapping, X, order=0, modes=("eval",))
    assert report.verdict == "pass" and "the gradients" in report.unchecked
    (failure,) = parity.check_model(mapping, X, modes=("eval",)).failures
    assert failure.jax_at.operation == "stop_gradient" and "Only JAX cuts" in failure.detail


def test_a_second_check_compiles_nothing_and_an_edit_is_seen():
    def check(factor):
        return parity.check(lambda x: 1.25 * x.sin(), lambda x: factor * jnp.sin(x), X, order=0).verdict

    compilations = []

    def listen(event, duration, **_):
        compilations.extend([event] * ("backend_compile" in event))

    assert check(1.25) == "pass"
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert check(1.25) == "pass" and not compilations
        assert check(1.26) == "fail" and compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def attention(x):
    return F.scaled_dot_product_attention(x.sin(), x, x, is_causal=True, scale=1.0)


def ported_attention(x, ahead=0, factor=1.0):
    mask = jnp.tri(6, k=ahead, dtype=bool)
    scores = jnp.sin(x) @ x.mT
    if factor != 1:
        scores = scores * factor
    return jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)) @ x


def in_pieces(x):
    outputs = []
    cache = 0.0
    for piece in (x[:, :5], x[:, 5:]):
        hidden = jnp.tanh(jnp.exp(piece))
        outputs.append(hidden.cumsum(1) + cache)
        cache = outputs[-1][:, :1]
    return jnp.concatenate(outputs, 1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("theirs", "ours", "line", "said"),
    [
        (attention, lambda x: ported_attention(x, ahead=1), "mask = ", ""),
        (attention, lambda x: ported_attention(x, factor=0.25), "scores = scores *", "times 0.25"),
        (lambda x: x.exp().tanh().cumsum(1), in_pieces, "cache = ", ""),
        (lambda x: F.gelu(x.exp()).cumsum(1), lambda x: jnp.exp(x).cumsum(1), "lambda", "Only torch has"),
        (
            lambda x: x.exp().cumsum(1).sin(),
            lambda x: jnp.sin(jnp.tanh(jnp.exp(x)).cumsum(1)),
            "(",
            "Only JAX has",
        ),
        (
            lambda x: x.exp().detach() * x.sin(),
            lambda x: jnp.exp(x) * jnp.sin(x),
            "lambda",
            "Only torch cuts",
        ),
    ],
)
def test_suspects(theirs, ours, line, said):
    (failure,) = parity.check(theirs, ours, X, cotangents=normal(1, X.shape, "float32")).failures
    in_jax = [at for at in failure.suspects if at.side == "JAX"]
    assert in_jax[0] == failure.jax_at and len(in_jax) <= 8 and failure.torch_at in failure.suspects
    assert any(line in at.code for at in in_jax) and said in failure.detail, failure


@pytest.mark.slow
def test_autograds_own_thread_changes_no_line(monkeypatch):
    """On a GPU the backward pass runs on another thread, which inherits the dispatch modes."""

    def theirs(x):
        a = x.tanh()
        b = (a * x).sin()
        return b.exp() * a

    cos = jax.custom_jvp(jnp.cos)
    cos.defjvp(lambda x, dx: (jnp.cos(x[0]), -2 * jnp.sin(x[0]) * dx[0]))
    sin = jax.custom_jvp(jnp.sin)
    sin.defjvp(lambda x, dx: (sin(x[0]), cos(x[0]) * dx[0]))
    engine = torch.autograd._engine_run_backward

    def in_a_thread(*args, **kwargs):
        def run(modes):
            for mode in modes:
                _python_dispatch._push_mode(mode)
            try:
                return engine(*args, **kwargs)
            finally:
                for _ in modes:
                    _python_dispatch._pop_mode()

        return pool.submit(run, _python_dispatch._get_current_dispatch_mode_stack()).result()

    def line():
        report = parity.check(theirs, lambda x: jnp.exp(sin(jnp.tanh(x) * x)) * jnp.tanh(x), X, order=2)
        return report.failures[0].torch_at

    expected = line()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(torch.autograd, "_engine_run_backward", in_a_thread)
        assert line() == expected and expected.function == "theirs"


def test_weights_that_a_conversion_has_rounded_are_named():
    mapping = port.match(nn.Linear(8, 8).bfloat16(), linear())
    mapping.copy_weights_to_torch().float()
    assert "rounded to bfloat16" in parity.check_model(mapping, np.float32(X), order=0).failures[0].detail
