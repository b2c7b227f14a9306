"""A loop passes only if the size of its gradients was shown, and its report names only tested causes."""

import types

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import nnx
from jax.flatten_util import ravel_pytree
from torch import nn
from torch.optim import lr_scheduler

from benchmarks import generated_loops
from jaxgrad import clip_gradient_norm, optim, parity, port
from parity_tests.helpers import assert_equal, normal

pytestmark = pytest.mark.usefixtures("float32")
DATA = normal(0, (3, 8, 4), "float32")
NAMES = ("a", "b")


def torch_loss(model, x):
    return model["a"](x).square().mean() + 9 * model["b"](x).square().mean()


def jax_loss(params, x):
    a, b = (x @ params[name]["kernel"] + params[name]["bias"] for name in NAMES)
    return jnp.mean(a**2) + 9 * jnp.mean(b**2)


def twins(dtype="float32"):
    """Two layers of one shape, so that only the values can say which state is whose."""
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(4, 3) for name in NAMES})
    params = {name: {"kernel": jnp.zeros((4, 3), dtype), "bias": jnp.zeros(3, dtype)} for name in NAMES}
    return model, params


def watched(make, steps=2, clip=lambda params: None, loss=torch_loss, schedule=lambda step: 1, pieces=1):
    model, params = twins()
    optimizer = make(model.parameters())
    scheduler = lr_scheduler.LambdaLR(optimizer, schedule)
    with parity.watch(model, steps) as run:
        for x in torch.tensor(DATA[:steps]):
            optimizer.zero_grad()
            for piece in x.chunk(pieces):
                loss(model, piece).backward()
            clip(list(model.parameters()))
            optimizer.step()
            scheduler.step()
    return run, port.match(model, params)


def checked(seen, tx, gradient=None, factor=1):
    run, mapping = seen

    def step(params, state, x):
        grads = (gradient or jax.grad(jax_loss))(params, x)
        updates, state = tx.update(optax.tree.scale(factor, grads), state, params)
        return optax.apply_updates(params, updates), state

    return parity.check_run(run, mapping, tx.init(mapping.flax_model), step, DATA)


def only_failure(report):
    assert len(report.failures) == 1, report
    return report.failures[0].detail


def one_for_each(tx):
    """The states are in the other order than the layers."""

    def update(grads, states, params):
        pairs = [tx.update(grads[x], state, params[x]) for x, state in zip(NAMES[::-1], states, strict=True)]
        return {"b": pairs[0][0], "a": pairs[1][0]}, [state for _, state in pairs]

    return optax.GradientTransformation(lambda params: [tx.init(params[x]) for x in NAMES[::-1]], update)


def inside(tx):
    def update(grads, state, params):
        updates, state = tx.update({"params": grads}, state, {"params": params})
        return updates["params"], state

    return optax.GradientTransformation(lambda params: tx.init({"params": params}), update)


def nameless(tx, pack=lambda x: x, unpack=lambda x: x):
    """Adam with its state in a plain dict, as hand-written code has it."""

    def stored(state):
        return {
            "t": state[0].count,
            "m": jax.tree.map(pack, state[0].mu),
            "v": jax.tree.map(pack, state[0].nu),
        }

    def update(grads, state, params):
        moments = jax.tree.map(unpack, (state["m"], state["v"]))
        updates, new = tx.update(grads, (optax.ScaleByAdamState(state["t"], *moments), optax.EmptyState()))
        return updates, stored(new)

    return optax.GradientTransformation(lambda params: stored(tx.init(params)), update)


ADAM = optax.adam(1e-3)
LAYOUTS = {
    "one optax state for each layer": (torch.optim.Adam, one_for_each(ADAM)),
    "one of ours for each layer": (torch.optim.Adam, one_for_each(optim.adam())),
    "optax inside a dict": (torch.optim.Adam, inside(ADAM)),
    "ours inside a dict": (torch.optim.Adam, inside(optim.adam())),
    "flattened": (torch.optim.Adam, optax.flatten(ADAM)),
    "partitioned": (torch.optim.Adam, optax.partition({"a": ADAM, "b": optim.adam()}, {"a": "a", "b": "b"})),
    "hand-written": (torch.optim.Adam, nameless(ADAM)),
    "adamax": (torch.optim.Adamax, optax.adamax(2e-3)),
    "adadelta": (torch.optim.Adadelta, optax.adadelta(1.0)),
    "rmsprop": (torch.optim.RMSprop, optax.rmsprop(1e-2, 0.99, eps_in_sqrt=False)),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_state_is_read_in_any_layout(layout):
    make, tx = LAYOUTS[layout]
    seen = watched(make, steps=1)
    right = checked(seen, tx)
    assert (right.verdict, right.unchecked) == ("pass", []), right
    wrong = checked(seen, tx, factor=8)
    assert len(wrong.failures) == 1 and wrong.failures[0].what != "update", wrong


@pytest.mark.slow
def test_a_state_that_cannot_be_read_leaves_the_check_open():
    report = checked(watched(torch.optim.Adam), nameless(ADAM, jnp.arcsinh, jnp.sinh), factor=8)
    assert report.verdict == "inconclusive" and "with SGD on both sides" in report.unresolved[0].detail, (
        report
    )


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "verdict"), [(1, "inconclusive"), (2, "pass")])
def test_a_momentum_of_another_convention_takes_two_steps(steps, verdict):
    seen = watched(lambda params: torch.optim.SGD(params, 0.01, 0.9), steps)
    assert checked(seen, optax.chain(optax.scale(-0.01), optax.trace(0.9))).verdict == verdict


def total_norm(params):
    return torch.cat([p.grad.flatten() for p in params]).norm()


def by_a_python_number(params):
    factor = 0.1 / total_norm(params).item()
    for p in params:
        p.grad.data.mul_(factor)


def after_a_division(params):
    total_norm(params).item()  # For a log.
    for p in params:
        p.grad = p.grad / 3
    norm = total_norm(params)
    for p in params:
        p.grad = p.grad * 0.1 / norm


def each_alone(params):
    grads = [p.grad for p in params]
    torch._foreach_mul_(grads, [0.01 / norm for norm in torch._foreach_norm(grads)])


CLIP = optax.clip_by_global_norm(0.1)
CLIPPINGS = {
    "a Python number": (by_a_python_number, CLIP, ("pass", "fail")),
    "after a division": (after_a_division, optax.chain(optax.scale(1 / 3), CLIP), ("pass", "fail")),
    "each alone": (
        each_alone,
        optax.stateless_with_tree_map(lambda g, _: g * 0.01 / jnp.linalg.norm(g)),
        ("pass", "fail"),
    ),
    "every value": (
        lambda params: nn.utils.clip_grad_value_(params, 1e-6),
        optax.clip(1e-6),
        ("inconclusive", "inconclusive"),
    ),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", CLIPPINGS)
def test_no_clipping_hides_a_factor(name):
    clip, link, verdicts = CLIPPINGS[name]
    seen = watched(lambda params: torch.optim.SGD(params, 1.0), 1, clip)

    reports = [
        checked(seen, optax.chain(link, optax.sgd(1.0)), logging_the_norm, factor) for factor in (1, 256)
    ]
    assert tuple(report.verdict for report in reports) == verdicts, reports


def clipped_to(limit):
    return lambda params: nn.utils.clip_grad_norm_(params, limit)


GUARDED = {
    "sgd": (torch.optim.SGD, optax.sgd(1e-3)),
    "nesterov with decay": (
        lambda params: torch.optim.SGD(params, 0.1, 0.9, weight_decay=0.01, nesterov=True),
        optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.1, 0.9, nesterov=True)),
    ),
    "adamw": (torch.optim.AdamW, optax.adamw(1e-3, weight_decay=0.01)),
    "adam with decay": (
        lambda params: torch.optim.Adam(params, weight_decay=0.01),
        optax.chain(optax.add_decayed_weights(0.01), ADAM),
    ),
} | {name: LAYOUTS[name] for name in ("adamax", "adadelta", "rmsprop")}


@pytest.mark.slow
@pytest.mark.parametrize("name", GUARDED)
def test_a_port_may_leave_out_a_negligible_guard_on_the_norm(name):
    make, tx = GUARDED[name]
    seen = watched(make, 3, clipped_to(0.01), lambda model, x: torch_loss(model, x) / 512)
    right = checked(seen, optax.chain(optax.clip_by_global_norm(0.01), tx), factor=1 / 512)
    assert (right.verdict, right.unchecked) == ("pass", []), right
    wrong = checked(seen, optax.chain(optax.clip_by_global_norm(0.01001), tx), factor=1 / 512)
    assert wrong.verdict == "fail" and "1e-6" not in str(wrong), wrong


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "is_named"), [(1e-4, True), (1.01e-4, False)])
def test_a_guard_that_matters_is_named_if_it_is_the_cause(limit, is_named):
    seen = watched(torch.optim.Adam, 1, clipped_to(1e-4), lambda model, x: torch_loss(model, x) / 8192)
    report = checked(seen, optax.chain(optax.clip_by_global_norm(limit), ADAM), factor=1 / 8192)
    assert ("`optim.clip_grad_norm` adds it too" in only_failure(report)) == is_named, report


@pytest.mark.slow
@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.Adam])
def test_check_optimizer_names_the_guard(make):
    tx = optax.chain(optax.clip_by_global_norm(0.5), optim.sgd() if make is torch.optim.SGD else optim.adam())
    report = parity.check_optimizer(make, tx, before_step=clipped_to(0.5), steps=4)
    assert "adds 1e-6" in only_failure(report) and "learning rate" not in str(report), report


@pytest.mark.slow
def test_a_wrong_norm_leads_the_report_even_behind_a_nan_guard():
    def gradient(params, x):
        grads = jax.grad(jax_loss)(params, x)
        is_finite = jnp.isfinite(optax.tree.norm(grads))
        return jax.tree.map(lambda grad: jnp.where(is_finite, grad, 0), grads)

    seen = watched(torch.optim.Adam, 1, clipped_to(0.1))
    assert checked(seen, optax.chain(CLIP, ADAM), gradient).ok
    for factor in (0.5, 1024):
        report = checked(seen, optax.chain(CLIP, ADAM), gradient, factor)
        assert f"torch's times {factor:.7g}." in only_failure(report), report
        assert report.failures[0].what == "their norm before clipping"


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "count"), [(1e9, 1), (float("inf"), 0)])
def test_a_port_may_leave_out_a_limit_that_only_logs_the_norm(limit, count):
    report = checked(watched(torch.optim.Adam, 1, clipped_to(limit)), ADAM)
    assert report.ok and ["norm of 1e+09," in line for line in report.unchecked] == [True] * count, report


def logging_the_norm(params, x):
    grads = jax.grad(jax_loss)(params, x)
    jax.debug.callback(lambda norm: None, optax.tree.norm(grads))
    return grads


def clipping_in_the_backward_pass(params, x):
    flat, unflatten = ravel_pytree(params)
    return unflatten(jax.grad(lambda flat: jax_loss(unflatten(clip_gradient_norm(flat, 1000)), x))(flat))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "gradient", "verdict"),
    [
        (ADAM, None, "inconclusive"),
        (optim.adam(), logging_the_norm, "inconclusive"),
        (optax.chain(optim.clip_grad_norm(1000), ADAM), None, "pass"),
        (optax.chain(optax.inject_hyperparams(optax.clip_by_global_norm)(1000.0), ADAM), None, "pass"),
        (ADAM, clipping_in_the_backward_pass, "pass"),
    ],
)
def test_a_port_needs_clipping_even_if_no_step_reaches_the_limit(tx, gradient, verdict):
    report = checked(watched(torch.optim.Adam, 1, clipped_to(1000)), tx, gradient)
    assert report.verdict == verdict, report
    assert ("optim.clip_grad_norm(1000)" in str(report)) == (verdict == "inconclusive"), report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "wrong"),
    [
        (optax.radam(1e-3), None),
        (optim.radam(), None),
        (optax.radam(1e-3, eps=1e-3), "eps"),
        (optim.radam(eps=1e-3), "eps"),
        (optax.radam(1e-3, threshold=1e9), "threshold"),
    ],
)
def test_radam_before_its_adaptive_steps(tx, wrong):
    report = checked(watched(torch.optim.RAdam), tx)
    assert [x.what for x in report.failures] == ([f"the optimizer's {wrong}"] if wrong else []), report
    assert "watch 6 steps" in report.unchecked[0]


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (1, "fail")])
def test_the_gradients_may_be_divided_by_any_number(offset, verdict):
    seen = watched(torch.optim.Adam, 1, loss=lambda model, x: torch_loss(model, x) / x.abs().sum())

    def gradient(params, x):
        grads = jax.grad(lambda params: jax_loss(params, x) + offset)(params)
        return jax.tree.map(lambda grad: grad / jnp.abs(x).sum(), grads)

    assert checked(seen, ADAM, gradient).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "verdict"), [(1e-5, "fail"), (0.1, "pass")])
def test_weights_in_another_dtype_fail_if_other_ones_move(rate, verdict):
    model, params = twins()
    with parity.watch(model.bfloat16(), 1) as run:
        torch_loss(model, torch.tensor(DATA[0]).bfloat16()).backward()
        torch.optim.Adam(model.parameters(), rate).step()
    rounded = DATA[0].astype(jnp.bfloat16)
    seen = run, port.match(model, params)
    report = checked(seen, optax.adam(rate), lambda params, _: jax.grad(jax_loss)(params, rounded))
    assert report.verdict == verdict, report
    assert report.ok or "in bfloat16, and JAX in float32" in only_failure(report)


def keys_for_ever():
    key = jax.random.key(0)
    while True:
        key, subkey = jax.random.split(key)
        yield subkey


def split_from(box):
    box.key, subkey = jax.random.split(box.key)
    return subkey


KEY_SOURCES = {
    "an attribute": (split_from, "pass"),
    "nnx.Rngs": (lambda box: box.rngs(), "pass"),
    "a generator": (lambda box: next(box.keys), "pass"),
    "never stored": (lambda box: jax.random.split(box.key)[1], "fail"),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("source", KEY_SOURCES)
def test_a_step_may_take_its_key_from_outside_and_leaves_no_tracer(source):
    next_key, verdict = KEY_SOURCES[source]
    seen = watched(torch.optim.SGD, loss=lambda model, x: torch_loss(model, nn.functional.dropout(x)))
    first_key = jax.random.key(0)
    box = types.SimpleNamespace(key=first_key, rngs=nnx.Rngs(0), keys=keys_for_ever(), losses=[])

    def gradient(params, x):
        dropped = 2 * x * jax.random.bernoulli(next_key(box), 0.5, x.shape)
        loss, grads = jax.value_and_grad(jax_loss)(params, dropped)
        box.losses.append(loss)
        return grads

    report = checked(seen, optax.sgd(1e-3), gradient)
    assert report.verdict == verdict, report
    assert box.key is first_key and box.losses == []
    assert_equal(jax.random.key_data(box.rngs()), jax.random.key_data(nnx.Rngs(0)()))
    assert not isinstance(next(box.keys), jax.core.Tracer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "is_key_used", "tx", "verdict"),
    [
        (1, True, ADAM, "pass"),
        (1, False, ADAM, "fail"),
        (2, False, ADAM, "fail"),
        (1, True, optax.chain(optax.scale(8), ADAM), "fail"),
    ],
)
def test_check_training_sees_an_ignored_key_and_a_scaled_gradient(steps, is_key_used, tx, verdict):
    mapping = port.match(*twins())
    params = mapping.copy_weights()

    def loss(params, batch):
        x, key = batch
        return jax_loss(
            params, 2 * x * jax.random.bernoulli(key if is_key_used else jax.random.key(0), 0.5, x.shape)
        )

    report = parity.check_training(
        mapping,
        torch.optim.Adam(mapping.torch_model.parameters()),
        (tx, tx.init(params)),
        lambda model, batch: torch_loss(model, nn.functional.dropout(batch[0])),
        loss,
        [(DATA[step], jax.random.key(step)) for step in range(steps)],
    )
    assert report.verdict == verdict and len(report.failures) == (verdict == "fail"), report


def warm_up(step):
    return (step + 1) / 4


SETTINGS = {
    "so divide the port's rate by 2": optax.adam(lambda step: 2e-3 * warm_up(step)),
    "one step ahead": optax.adam(lambda step: 1e-3 * warm_up(step + 1)),
    "one step behind": optax.adam(lambda step: 1e-3 * warm_up(step - 1)),
    "those of 0.00025, 0.00025, 0.00025": optim.adam(2.5e-4),
    "beta1=0.8,": optax.adam(lambda step: 1e-3 * warm_up(step), b1=0.8),
    "beta2=0.99,": optax.adam(lambda step: 1e-3 * warm_up(step), b2=0.99),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("said", SETTINGS)
def test_a_wrong_setting_is_one_fault_that_says_what_to_change(said):
    assert said in only_failure(checked(watched(torch.optim.Adam, 3, schedule=warm_up), SETTINGS[said]))


@pytest.mark.slow
@pytest.mark.parametrize(("start", "verdict"), [(1e-10, "pass"), (1e-3, "fail")])
def test_a_warm_up_from_nearly_zero(start, verdict):
    def schedule(step):
        return start + (1 - start) * min(step / 2, 1)

    def make(params):
        optimizer = torch.optim.Adam(params)
        return optimizer, lr_scheduler.LambdaLR(optimizer, schedule)

    tx = optax.adam(optax.linear_schedule(0.0, 1e-3, 2))
    for report in (
        parity.check_optimizer(make, tx, steps=4, dtype="float32"),
        checked(watched(torch.optim.Adam, 3, schedule=schedule), tx),
    ):
        assert report.verdict == verdict, report
        assert report.ok or "learning rate" in only_failure(report)


def clip_apart(params):
    nn.utils.clip_grad_norm_(params[:2], 0.1)
    nn.utils.clip_grad_norm_(params[2:], 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rmsprop", "optax inside a dict"])
@pytest.mark.parametrize("is_apart", [True, False])
def test_networks_that_are_clipped_together_or_apart(name, is_apart):
    make, tx = LAYOUTS[name]
    seen = watched(make, 1, clip_apart if is_apart else lambda params: nn.utils.clip_grad_norm_(params, 0.1))
    clip = optim.clip_grad_norm(0.1)
    detail = only_failure(checked(seen, optax.chain(clip if is_apart else one_for_each(clip), tx)))
    assert ("torch clips 2 groups apart" if is_apart else "torch clips all") in detail


@pytest.mark.slow
def test_micro_batches_that_are_clipped_apart():
    seen = watched(torch.optim.Adam, 1, lambda params: nn.utils.clip_grad_norm_(params, 0.1), pieces=2)

    def gradient(params, x):
        return optax.tree.add(*(CLIP.update(jax.grad(jax_loss)(params, x), ())[0] for x in jnp.split(x, 2)))

    report = checked(seen, ADAM, gradient)
    assert "clip their sum" in only_failure(report) and report.failures[0].jax_at is None, report


@pytest.mark.slow
def test_a_parameter_that_torch_has_skipped():
    seen = watched(torch.optim.AdamW, 1, loss=lambda model, x: model["a"](x).square().mean())
    gradient = jax.grad(lambda params, x: jnp.mean((x @ params["a"]["kernel"] + params["a"]["bias"]) ** 2))
    report = checked(seen, optim.adamw(), gradient)
    assert "zero_is_missing=True" in only_failure(report) and report.failures[0].jax_at is None


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", range(14))
def test_generated_loops(seed):
    trial = generated_loops.trial(seed)
    assert (trial.rewritten.verdict, trial.edited.verdict) == ("pass", "fail"), str(trial)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "verdict"), [(1, "inconclusive"), (2, "pass")])
def test_an_optimizer_that_is_made_after_the_watch_has_ended(steps, verdict):
    model, params = twins()
    with parity.watch(model, steps) as run:
        for name, weight in zip(NAMES, (1, 9), strict=True):
            (weight * model[name](torch.tensor(DATA[0])).square().mean()).backward()
            torch.optim.SGD(model[name].parameters(), 0.01).step()

    def loss(layer, x, weight):
        return weight * jnp.mean((x @ layer["kernel"] + layer["bias"]) ** 2)

    def step(params, state, x):
        for name, weight in zip(NAMES, (1, 9), strict=True):
            grads = jax.grad(loss)(params[name], x, weight)
            params = params | {name: optax.tree.add_scale(params[name], -0.01, grads)}
        return params, state

    report = parity.check_run(run, port.match(model, params), (), step, DATA[:1])
    assert report.verdict == verdict, report
