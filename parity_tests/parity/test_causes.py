"""A report states a cause or a fix only if it has tried it, and finds the line in a training loop too."""

import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.nn import functional as F

from benchmarks import planting
from benchmarks.lines_in_loops import development
from jaxgrad import parity, port
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (4, 8), "float32")
RNGS = nnx.Rngs(0)


def checked(model, net, x, **options):
    mapping = port.match(model, net)
    mapping.copy_weights()
    return parity.check_model(mapping, x, modes=("eval",), **options)


def exact_gelu(x):
    return jax.nn.gelu(x, approximate=False)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize(
    ("middle", "fix"),
    [
        (jax.nn.gelu, "jax.nn.gelu(x, approximate=False)"),
        (lambda x: exact_gelu(jnp.tanh(x)), ""),
        (lambda x: exact_gelu(jnp.log(x)), ""),
    ],
)
def test_a_fix_is_offered_only_where_it_helps(middle, fix, is_recorded):
    def in_torch(x):
        return F.gelu(x.exp()).cumsum(1).sin()

    def in_jax(x):
        return jnp.sin(middle(jnp.exp(x)).cumsum(1))

    if is_recorded:
        report = parity.replay(parity.record(in_torch, X, order=0), in_jax)
    else:
        report = parity.check(in_torch, in_jax, X, order=0)
    assert [failure.fix for failure in report.failures] == [fix], report
    assert str(report).splitlines()[1].startswith("  - To match torch" if fix else "  - Compare")


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("x", "options", "fix"),
    [
        (X, {}, "epsilon=1e-05"),
        (100 + normal(0, (4, 128), "float32"), {"epsilon": 1e-5}, "use_fast_variance=False"),
    ],
)
@pytest.mark.parametrize("is_linen", [False, True])
def test_a_norm_gets_the_setting_that_settles_it(x, options, fix, is_linen):
    model = nn.LayerNorm(x.shape[1])
    if is_linen:
        norm = linen.LayerNorm(**options)
        variables = norm.init(jax.random.key(0), x)
        report = checked(
            model, variables, x, flax_fn=lambda variables, x, train: (norm.apply(variables, x), {})
        )
    else:
        report = checked(model, nnx.LayerNorm(x.shape[1], rngs=RNGS, **options), x)
    assert [failure.fix for failure in report.failures] == [fix], report


@pytest.mark.slow
def test_three_faults_that_leave_no_likeness_are_all_named():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 3, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(27, 6), nn.Linear(6, 6), nn.GELU()]
    net = nnx.Sequential(
        nnx.Conv(2, 3, (3, 3), 2, rngs=RNGS),
        jnp.tanh,
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(27, 6, rngs=RNGS),
        nnx.Linear(6, 6, rngs=RNGS),
        jax.nn.relu,
    )
    report = checked(nn.Sequential(*layers), net, normal(0, (4, 2, 6, 6), "float32"))
    padding, flatten, gelu = report.failures
    assert "Its padding is (1, 1) in torch and 'SAME' in Flax." in padding.detail
    assert flatten.fix.startswith('layouts={"3.weight": port.after_flatten(3)}') and "gelu" in gelu.fix
    assert "at least" not in str(report), report


@pytest.mark.slow
def test_a_padding_that_only_has_another_name_is_not_blamed():
    conv = nnx.Conv(2, 3, 3, kernel_dilation=2, rngs=RNGS)
    model = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1))
    report = checked(model, nnx.Sequential(conv), normal(0, (4, 2, 7), "float32"), channels_last=True)
    (failure,) = report.failures
    assert "Its dilation is" in failure.detail and "Its padding" not in failure.detail, report


@pytest.mark.slow
def test_the_headline_says_if_the_search_has_stopped_early():
    recording = parity.record(lambda x: x.sin().cumsum(1).exp(), X, order=0)
    assert "at least 1 fault" in str(parity.replay(recording, lambda x: jnp.exp(jnp.cos(x).cumsum(1))))
    assert ": 1 fault" in str(parity.replay(recording, lambda x: jnp.expm1(jnp.sin(x).cumsum(1))))


@pytest.mark.slow
def test_a_value_that_the_port_forgets_to_use_is_not_blamed():
    def in_jax(x, y):
        unused = jnp.tanh(jnp.exp(x))  # noqa: F841
        return jnp.cos(y) * jnp.sin(y)

    report = parity.check(lambda x, y: x.exp().tanh().cos() * y.sin(), in_jax, X, X[::-1] ** 2, order=0)
    assert [failure.torch_at.operation for failure in report.failures] == ["cos"], report


@pytest.mark.slow
def test_no_grad_in_a_function_is_named():
    def in_torch(x):
        with torch.no_grad():
            scale = x.exp().sum(1, keepdim=True)
        return (x / scale).sin()

    (failure,) = parity.check(in_torch, lambda x: jnp.sin(x / jnp.exp(x).sum(1, keepdims=True)), X).failures
    assert "Only torch cuts" in failure.detail and failure.torch_at.code.startswith("scale ="), failure


def test_an_edited_file_is_quoted_as_it_is_now(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for code in ("return jnp.cos(x)", "return jnp.tanh(x)"):
        (tmp_path / "edited_port.py").write_text(f"import jax.numpy as jnp\ndef f(x):\n    {code}\n")
        module = importlib.import_module("edited_port")
        del sys.modules["edited_port"]
        assert parity.check(torch.sin, module.f, X, order=0).failures[0].jax_at.code == code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "right", "wrong", "said"),
    [
        ("double DQN", "goes_on = 1 - done", "goes_on = 1 - 0.5 * done", ""),
        ("double DQN", 'mlp(frozen["pi"], later)', 'mlp(p["pi"], later)', ""),
        ("double DQN", "goes_on * worth", "goes_on * worth[:, None]", "to the shape (12, 12)"),
        ("TD3", "0.4 * noise, -0.5, 0.5", "0.4 * noise, -0.3, 0.3", ""),
        ("TD3", "0.4 * noise, -0.5, 0.5", "0.4 * noise, -5, 5", ""),
        ("TD3", 'mlp(frozen["pi"], later)) + jitter', 'mlp(p["pi"], later)) + jitter', ""),
        ("TD3", "jnp.tanh(mlp(pi, now))", "jnp.sin(mlp(pi, now))", ""),
        ("PPO", "advantage.std(ddof=1)", "advantage.std()", "use: jnp.std(x, ddof=1)"),
        ("PPO", "jax.lax.stop_gradient(returns - value)", "returns - value", "Only torch cuts"),
        (
            "PPO",
            "jax.lax.stop_gradient(returns - value)",
            "jnp.tanh(jax.lax.stop_gradient(returns - value))",
            "",
        ),
        ("SimSiam", 'jax.lax.stop_gradient(mlp(p["pi"], second))', 'mlp(p["pi"], second)', "Only torch cuts"),
        ("PPO", 'mlp(p["v"], now)[:, 0]', 'jax.lax.stop_gradient(mlp(p["v"], now)[:, 0])', "Only JAX cuts"),
        ("PPO", "0.5 * value_loss", "0.5 / value_loss", ""),
        (
            "PPO",
            "(advantage - advantage.mean()) / spread",
            "1.1 * (advantage - advantage.mean()) / spread",
            "",
        ),
        ("SimSiam", "(unit(guess) * unit(other)).sum(-1)", "1.1 * (unit(guess) * unit(other)).sum(-1)", ""),
        ("SimSiam", "approximate=False", "approximate=True", "use: jax.nn.gelu(x, approximate=False)"),
        ("SimSiam", "jnp.maximum(length, 1e-12)", "(length + 1e-3)", "use: x / jnp.maximum("),
        # In these, a line that is right has no match in torch either.
        ("diffusion", "alpha_bar / (1 - alpha_bar)", "1.1 * alpha_bar / (1 - alpha_bar)", ""),
        ("PPO", "- 0.01 * entropy", "+ 0.01 * entropy", ""),
        ("IMPALA", "BASELINE_COST * baseline_loss", "BASELINE_COST / baseline_loss", ""),
        (
            "FixMatch",
            "Classifier().apply(variables, inputs)",
            "Classifier().apply(variables, inputs)[:, ::-1]",
            "",
        ),
        # torch drops the rows that the port masks.
        ("REINFORCE", "-0.5 * z**2 - jnp.log(std)", "-0.5 * z**2 + jnp.log(std)", ""),
        ("REINFORCE", "jnp.log(std) + 0.5", "jnp.log(-std) + 0.5", "and NaN or infinite in JAX"),
        ("REINFORCE", "jnp.sum(x * valid)", "jnp.sum(jnp.sqrt(x) * valid)", "The NaN in JAX's loss is made"),
        # The temperature's loss calls no module.
        ("SAC", "entropy = -log_prob.mean()", "entropy = -1.1 * log_prob.mean()", ""),
        ("GAN", "real_loss + fake_loss", "jax.lax.stop_gradient(real_loss) + fake_loss", "Only JAX cuts"),
        (
            "VAE",
            'state.apply_fn({"params": params}, images, key)',
            'jax.lax.stop_gradient(state.apply_fn({"params": params}, images, key))',
            "Only JAX cuts",
        ),
    ],
)
def test_the_line_in_a_loop(loop, right, wrong, said, tmp_path):
    row = development.LOOPS[loop]
    source = row.source()
    (tmp_path / "port.py").write_text(source.replace(right, wrong))
    case_for = row.watch()
    report = case_for(planting.imported("changed_port", tmp_path / "port.py")).check()
    (failure,) = report.failures
    assert failure.jax_at.line == source[: source.index(right)].count("\n") + 1, report
    assert said in str(failure), report


@pytest.mark.slow
def test_a_saved_run_finds_the_same_line(tmp_path):
    row = development.LOOPS["diffusion"]
    (tmp_path / "port.py").write_text(row.source().replace("snr = alpha_bar", "snr = 1.1 * alpha_bar"))
    case = row.watch()(planting.imported("changed_port", tmp_path / "port.py"))
    case.run.save(tmp_path / "run.zip")
    (failure,) = case._replace(run=tmp_path / "run.zip").check().failures
    assert failure.jax_at.code.startswith("snr = ")


@pytest.mark.slow
@pytest.mark.parametrize("wrong", ["actor", "critic"])
def test_two_losses_of_one_forward_pass_each_get_their_line(wrong):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(8, 1, bias=False) for name in ("actor", "critic")})
    mapping = port.match(model, {name: {"kernel": jnp.zeros((8, 1))} for name in model})
    x = torch.tensor(X)
    with parity.watch(model, steps=1) as run:
        optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in model.values()]
        value = model.critic(x)
        losses = (model.actor(x).tanh() * value.detach()).mean(), value.sigmoid().square().mean()
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()

    def loss_fn(params, x):
        value = x @ params["critic"]["kernel"]
        actor = (jnp.sin if wrong == "actor" else jnp.tanh)(x @ params["actor"]["kernel"])
        critic = (jnp.exp if wrong == "critic" else jax.nn.sigmoid)(value)
        return jnp.mean(actor * jax.lax.stop_gradient(value)), jnp.mean(critic**2)

    def step(params, state, x):
        actor = jax.grad(lambda params: loss_fn(params, x)[0])(params)["actor"]
        critic = jax.grad(lambda params: loss_fn(params, x)[1])(params)["critic"]
        return optax.tree.add_scale(params, -0.1, {"actor": actor, "critic": critic}), state

    (failure,) = parity.check_run(run, mapping, (), step, [X]).failures
    assert failure.jax_at.code.startswith(f"{wrong} = "), failure


@pytest.mark.slow
def test_a_layer_norm_in_a_loop_gets_its_epsilon():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6), nn.Linear(6, 2))
    net = nnx.Sequential(
        nnx.Linear(8, 6, rngs=RNGS), nnx.LayerNorm(6, rngs=RNGS), nnx.Linear(6, 2, rngs=RNGS)
    )
    mapping = port.match(model, net)
    optimizer = nnx.Optimizer(mapping.copy_weights(), optax.sgd(0.1), wrt=nnx.Param)
    with parity.watch(model, steps=1) as run:
        model(torch.tensor(X)).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    def step(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(x) ** 2))(net))

    report = parity.check_run(run, mapping, optimizer, step, [np.asarray(X)])
    assert [failure.fix for failure in report.failures] == ["epsilon=1e-05"], report
