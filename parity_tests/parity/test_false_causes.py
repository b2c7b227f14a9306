"""A report blames no right line, states no untested cause, and has one failure for one edit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional as F

from jaxgrad import parity, port
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (4, 8), "float32")
INPUTS = 3 * normal(1, (2, 6, 8), "float32")
LABELS = np.array([[1, 2, 0, 0, 3, 1], [0, 2, 2, 1, 3, 1]])
LIMIT = 0.1


@pytest.fixture(scope="module")
def check_accumulation():
    """torch averages a masked loss over two micro-batches, and then clips."""
    torch.manual_seed(0)
    model = nn.Linear(8, 4)
    with jax.enable_x64(False):
        mapping = port.match(model, {"kernel": jnp.zeros((8, 4)), "bias": jnp.zeros(4)})
        params = mapping.copy_weights()
    with parity.watch(model, steps=1) as run:
        for x, labels in zip(torch.tensor(INPUTS), torch.tensor(LABELS), strict=True):
            (F.cross_entropy(model(x), labels, ignore_index=0) / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        torch.optim.Adam(model.parameters()).step()

    def check(mask_of=lambda y: y != 0, count_of=jnp.sum, divisor=2, limit=LIMIT, rate=1e-3):
        tx = optax.chain(optax.clip_by_global_norm(limit) if limit else optax.identity(), optax.adam(rate))

        def loss(params, x, labels):
            logits = x @ params["kernel"] + params["bias"]
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            mask = mask_of(labels)
            mean = (losses * mask).sum() / count_of(mask)
            return mean, jnp.abs(logits).mean()

        def step(params, state, batch):
            grads = [jax.grad(loss, has_aux=True)(params, *micro)[0] for micro in zip(*batch, strict=True)]
            updates, state = tx.update(jax.tree.map(lambda a, b: (a + b) / divisor, *grads), state)
            return optax.apply_updates(params, updates), state

        return parity.check_run(run, mapping, tx.init(params), step, [(INPUTS, LABELS)])

    return check


@pytest.mark.slow
def test_the_right_accumulation_passes(check_accumulation):
    check_accumulation().assert_ok()


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("change", "opening"),
    [
        ({"limit": None}, "Clip the gradients as torch does."),
        ({"limit": 2 * LIMIT}, "Compare how the two loops scale their losses"),
        ({"rate": 2e-3}, "Compare the learning rates."),
    ],
)
def test_a_fault_after_the_backward_pass_blames_no_line(check_accumulation, change, opening):
    (failure,) = check_accumulation(**change).failures
    assert (failure.jax_at, failure.fix) == (None, "") and str(failure).startswith(opening), failure


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "code"), [({"mask_of": lambda y: y != 3}, "y != 3"), ({"count_of": len}, "mean =")]
)
def test_a_masked_loss_is_blamed_on_its_mask_or_its_mean(check_accumulation, change, code):
    (failure,) = check_accumulation(**change).failures
    assert code in failure.jax_at.code and "cross_entropy(x, target, ignore_index=0" in failure.fix, failure
    assert not any("jnp.abs(logits)" in at.code for at in failure.suspects)


@pytest.mark.slow
def test_a_slope_is_not_called_a_factor_and_a_factor_is():
    def in_torch(x):
        return F.leaky_relu(x.sin(), 0.1).cumsum(1).tanh()

    def ported(slope, factor):
        return lambda x: jnp.tanh((factor * jax.nn.leaky_relu(jnp.sin(x), slope)).cumsum(1))

    assert "JAX's values are torch's times" not in str(parity.check(in_torch, ported(0.01, 1), X, order=0))
    assert "JAX's values are torch's times 1.5." in str(parity.check(in_torch, ported(0.1, 1.5), X, order=0))


@pytest.mark.slow
def test_two_swapped_names_are_one_failure():
    def in_torch(x):
        scale, shift = x.sin().chunk(2, 1)
        return (x[:, :4] * (1 + scale) + shift).tanh().cumsum(1)

    def in_jax(x):
        shift, scale = jnp.split(jnp.sin(x), 2, 1)
        h = x[:, :4] * (1 + scale) + shift
        return jnp.tanh(h).cumsum(1)

    (failure,) = parity.check(in_torch, in_jax, X, order=0).failures
    assert any(at.code.startswith("shift, scale") for at in failure.suspects), failure


@pytest.mark.slow
def test_a_fix_with_axes_says_which_layout_it_is_for():
    def in_torch(x):
        return x.sin().repeat_interleave(2, 0).cumsum(0).exp()

    def in_jax(x):
        h = jnp.sin(x.T)
        h = jnp.tile(h, (1, 2))
        return jnp.exp(h.cumsum(1)).T

    (failure,) = parity.check(in_torch, in_jax, X, order=0).failures
    assert failure.fix == "jnp.repeat(x, 2, axis=0)  # if x has torch's shape, (4, 8)", failure


@pytest.mark.slow
def test_a_group_norm_keeps_the_setting_that_was_tried():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4))
    model[0].bias.data += 100
    rngs = nnx.Rngs(0)
    layers = nnx.Conv(2, 4, (3, 3), padding=0, rngs=rngs), nnx.GroupNorm(4, 2, epsilon=1e-5, rngs=rngs)
    mapping = port.match(model, nnx.Sequential(*layers))
    mapping.copy_weights()
    report = parity.check_model(mapping, normal(0, (2, 2, 8, 8), "float32"), modes=("eval",), order=0)
    assert [failure.fix for failure in report.failures] == ["use_fast_variance=False"], report
    assert "torch has float64" not in str(report)


@pytest.mark.slow
def test_the_line_inside_a_functions_cond_is_named():
    def taken(x):
        h = jnp.sin(x)
        h = jax.nn.gelu(h)
        return h.cumsum(1)

    def in_jax(x):
        return jax.lax.cond(x.size * x.max() > 0, taken, jnp.cos, x)

    (failure,) = parity.check(lambda x: F.gelu(x.sin()).cumsum(1), in_jax, X, order=0).failures
    assert failure.jax_at.code == "h = jax.nn.gelu(h)", failure


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "activation", "code"), [(0.1, jnp.tanh, None), (0.05, jnp.tanh, ""), (0.1, jnp.sin, "hidden =")]
)
def test_a_step_with_two_updates_gets_a_report(rate, activation, code):
    model = nn.Linear(8, 4)
    mapping = port.match(model, {"kernel": jnp.zeros((8, 4)), "bias": jnp.zeros(4)})
    params = mapping.copy_weights()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    with parity.watch(model, steps=4) as run:
        for x in [*torch.tensor(INPUTS)] * 2:
            optimizer.zero_grad()
            model(x).tanh().square().mean().backward()
            optimizer.step()
    tx = optax.adam(rate)

    def loss(params, x):
        logits = x @ params["kernel"] + params["bias"]
        hidden = activation(logits)
        return jnp.mean(hidden**2)

    def epoch(params, state, batch):
        for x in batch:
            updates, state = tx.update(jax.grad(loss)(params, x), state)
            params = optax.apply_updates(params, updates)
        return params, state

    report = parity.check_run(run, mapping, tx.init(params), epoch, [INPUTS, INPUTS])
    named = [failure.jax_at.code[:8] if failure.jax_at else "" for failure in report.failures]
    assert (report.ok, named) == ((True, []) if code is None else (False, [code])), report


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("in_torch", "in_jax", "fix"),
    [
        (F.relu, lambda x: jnp.maximum(x, 0), "jax.nn.relu(x)"),
        (torch.abs, jnp.abs, "jnp.sign(x) * x"),
        (F.hardtanh, jax.nn.hard_tanh, "jnp.where(x <= -1.0, -1.0, jnp.where(x >= 1.0, 1.0, x))"),
    ],
)
def test_a_fix_for_a_gradient_is_offered_once_it_has_given_that_gradient(in_torch, in_jax, fix):
    x = np.concatenate([X, np.eye(8, dtype="float32")[:1]])
    assert [failure.fix for failure in parity.check(in_torch, in_jax, x).failures] == [fix]


@pytest.mark.slow
def test_a_mean_for_a_sum_that_is_divided_later_is_not_blamed():
    def in_torch(x):
        return (x.square().sum() + 0.3 * x.sin().sum()) / len(x)

    def in_jax(x):
        size = jnp.square(x).sum(1).mean()
        wave = jnp.cos(x).sum(1).mean()
        return size + 0.3 * wave

    assert parity.check(in_torch, in_jax, X, order=0).failures[0].jax_at.code.startswith("wave")


def test_a_line_that_only_python_computes_is_a_suspect():
    def in_jax(x):
        spacing = 8 / 5
        h = jnp.sin(x) / spacing
        return h.cumsum(1)

    (failure,) = parity.check(lambda x: (x.sin() / 2).cumsum(1), in_jax, X, order=0).failures
    assert "spacing = 8 / 5" in [at.code for at in failure.suspects], failure
