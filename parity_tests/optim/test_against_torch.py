"""Every optimizer against live torch.optim. Displacements are compared, not parameters."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO

from jaxgrad import optim, schedules
from parity_tests.helpers import OP, TRAJECTORY, assert_close, assert_equal, normal
from parity_tests.optim.cases import BY_NAME, IN_TORCH, STEPS, displacement, gradients, ids, run, take_steps
from parity_tests.optim.live import foreach_settings, run_torch
from parity_tests.sampling import pairwise
from parity_tests.torch_helpers import tensor

every_case = pytest.mark.parametrize("case", IN_TORCH, ids=ids)


def assert_same_run(case, params, ours, theirs, dtype="float64"):
    assert_close(displacement(ours, params), displacement(theirs, params), case.tolerance(dtype))


@pytest.mark.versions
def test_every_torch_optimizer_is_there():
    classes = {
        n for n, c in vars(torch.optim).items() if inspect.isclass(c) and issubclass(c, torch.optim.Optimizer)
    }
    assert {case.torch_name for case in IN_TORCH} == classes - {"Optimizer", "LBFGS"}


@pytest.mark.versions
@every_case
def test_arguments_and_defaults_are_torchs(case):
    ours = inspect.signature(getattr(optim, case.name)).parameters
    theirs = dict(inspect.signature(getattr(torch.optim, case.torch_name)).parameters)
    for name in ("params", "capturable", "differentiable"):
        theirs.pop(name, None)
    assert {name: ours[name].default for name in theirs} == {name: p.default for name, p in theirs.items()}
    positional = [name for name, p in ours.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]


def grid_rows():
    for case in IN_TORCH:
        quick = pairwise(case.grid)
        for options in case.grid:
            yield pytest.param(case, options, marks=() if options in quick else pytest.mark.slow)


@pytest.mark.parametrize(("case", "options"), list(grid_rows()), ids=ids)
def test_the_whole_grid_in_float64(case, options):
    params = case.params()
    grads = gradients(params)
    ours, _ = run(getattr(optim, case.name)(**options), params, grads)
    for setting in foreach_settings(case):
        assert_same_run(case, params, ours, run_torch(case, options | setting, params, grads)[0])


@pytest.mark.sampled(1)
@every_case
def test_float32(case, float32, strict):
    params = case.params("float32")
    grads = gradients(params)
    for options in (case.grid[0], case.full):
        ours, _ = run(getattr(optim, case.name)(**options), params, grads)
        assert_same_run(case, params, ours, run_torch(case, options, params, grads)[0], "float32")


@pytest.mark.versions
@pytest.mark.parametrize("beta2", [0.3, 0.999, 0.9999, 0.999999])
@pytest.mark.parametrize("name", ["adam", "radam"])
def test_float32_bias_correction_keeps_its_digits(name, beta2, float32):
    params, options = {"p": np.zeros(1, np.float32)}, {"betas": (0.9, beta2)}
    grads = {"p": np.full((8, 1), 1e-7 if name == "radam" else 1, np.float32)}
    expected, _ = run_torch(BY_NAME[name], options, *jax.tree.map(lambda x: x.astype(float), (params, grads)))
    assert_close(run(getattr(optim, name)(**options), params, grads)[0], expected, OP["float32"])


@pytest.mark.sampled(2)
@every_case
@pytest.mark.parametrize("foreach", [False, True])
def test_missing_gradients_complex_leaves_a_schedule_and_the_state(case, foreach):
    params = case.params()
    if case.complex:
        params |= {"y": normal(7, 3, "complex128"), "z": normal(8, 3, "complex128")}
    grads = gradients(params, 40)
    active = {name: normal(i, 40) > -0.3 for i, name in enumerate(params)}
    active["b"][:5] = False
    tx = case.make(lr=schedules.exponential_lr(0.02, 0.95), foreach=foreach)
    ours, state = run(tx, params, grads, active=active)
    options = case.full | {"lr": 0.02}
    theirs, expected = run_torch(
        case, options, params, grads, active, lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.95)
    )
    assert_same_run(case, params, ours, theirs)
    named = optim.named_state(state, params)
    for name in params:
        assert named["step"][name] == active[name].sum()
        assert {key for key in named if named[key][name] is not None} == {*expected[name], "step"}
        for key, value in expected[name].items():
            assert_close(named[key][name], value, TRAJECTORY["float64"])


@pytest.mark.parametrize("name", ["sgd", "rmsprop"])
def test_a_momentum_that_is_sometimes_zero(name):
    case, values = BY_NAME[name], np.array([0, 0, 0.5, 0.9, 0, 0.7, 0.7, 0.7])
    params = case.params()
    grads = gradients(params, 7)

    class Setter:
        def __init__(self, optimizer):
            self.group, self.values = optimizer.param_groups[0], iter(values)
            self.step()

        def step(self):
            self.group["momentum"] = next(self.values)

    if name == "rmsprop":
        values[0] = 0.3  # torch allocates the buffer only at the first step.
    ours, _ = run(case.make(momentum=lambda t: jnp.asarray(values)[t]), params, grads)
    assert_same_run(case, params, ours, run_torch(case, case.full, params, grads, schedule=Setter)[0])


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "rmsprop", "adagrad", "nadam", "radam", "asgd"])
def test_property_traced_hyperparameters(name):
    case = BY_NAME[name]
    params = case.params()
    grads = gradients(params, 12)

    def options(lr, decay, rate):
        rates = {"betas": (rate, 1 - rate / 10), "momentum": rate, "alpha": rate, "lr_decay": rate}
        known = inspect.signature(getattr(optim, name)).parameters
        return case.full | {"lr": lr, "weight_decay": decay} | {k: v for k, v in rates.items() if k in known}

    ours = jax.jit(lambda *numbers: take_steps(getattr(optim, name)(**options(*numbers)), params, grads)[0])

    @settings(max_examples=10)
    @given(st.floats(0.01, 0.1), st.sampled_from([0.0, 0.01, 0.5]), st.floats(0.4, 0.95))
    def check(lr, decay, rate):
        assert_same_run(
            case, params, ours(lr, decay, rate), run_torch(case, options(lr, decay, rate), params, grads)[0]
        )

    check()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", [case for case in IN_TORCH if not case.elementwise], ids=ids)
def test_half_precision_state_follows_torch(case, dtype, float32):
    params = case.params(dtype)
    grads = {
        name: (normal(i, (4, *p.shape)) / 4 + 1).astype(p.dtype) for i, (name, p) in enumerate(params.items())
    }
    options = case.full | {"lr": 0.1} | ({"eps": 1e-3} if case.name == "muon" else {})
    if case.name == "muon":  # Without nesterov, torch normalises a bfloat16 momentum buffer in place.
        options["nesterov"] = True
    ours, state = run(getattr(optim, case.name)(**options), params, grads)
    theirs, _ = run_torch(case, options, params, grads)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((ours, state.slots))} == {dtype}
    # torch rounds the parameters twice a step, so here they are compared, and not their displacement.
    assert_close(ours, theirs, max(2 * OP[dtype], case.tolerance()))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["adagrad", "sparse_adam", "sgd"])
def test_an_embedding_table_with_repeated_indices(name, foreach):
    case = BY_NAME[name]
    options = {"lr": 0.1, "maximize": True} | {"adagrad": {"lr_decay": 0.1}, "sgd": {"momentum": 0.5}}.get(
        name, {}
    )
    params = {"table": normal(0, (9, 3)), "other": normal(1, (9, 3))}
    rows, cotangents = np.random.default_rng(0).integers(0, 8, (30, 5)), normal(2, (30, 5, 3))
    cotangents[3] = 0  # Stored zeros count as touched.
    tables = {
        key: torch.nn.Embedding.from_pretrained(
            tensor(p), False, sparse=key == "table" or name == "sparse_adam"
        )
        for key, p in params.items()
    }
    optimizer = getattr(torch.optim, case.torch_name)([t.weight for t in tables.values()], **options)
    tx = getattr(optim, name)(**options, foreach=foreach)

    @jax.jit
    def step(params, state, rows, cotangent):
        sparse = BCOO((cotangent, rows[:, None]), shape=(9, 3))
        dense = BCOO((cotangent + 1, rows[:, None]), shape=(9, 3)).todense()
        updates, state = tx.update({"table": sparse, "other": dense}, state, params)
        return optax.apply_updates(params, updates), state

    ours, state = params, tx.init(params)
    for r, g in zip(rows, cotangents, strict=True):
        ours, state = step(ours, state, r, g)
        optimizer.zero_grad()
        tables["table"](torch.tensor(r)).backward(tensor(g))
        tables["other"](torch.tensor(r)).backward(tensor(g + 1))
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    assert_same_run(case, params, ours, {key: t.weight.detach().numpy() for key, t in tables.items()})
    assert_equal(ours["table"][8], params["table"][8])


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("norm", (0.7,)),
        ("norm", (0.7, 1)),
        ("norm", (0.7, 3.5)),
        ("norm", (0.7, np.inf)),
        ("norm", (1e3,)),
        ("value", (0.2,)),
    ],
)
def test_clipping(name, args):
    case = BY_NAME["sgd"]
    params = case.params() | ({"z": normal(7, 3, "complex128")} if name == "norm" else {})
    grads, active = gradients(params), {key: normal(i, STEPS) > -1 for i, key in enumerate(params)}
    tx = optax.chain(getattr(optim, f"clip_grad_{name}")(*args), case.make())
    clip = getattr(torch.nn.utils, f"clip_grad_{name}_")
    theirs, _ = run_torch(
        case, case.full, params, grads, active, before_step=lambda leaves: clip(leaves, *args)
    )
    assert_same_run(case, params, run(tx, params, grads, active=active)[0], theirs)


def test_muon_on_transposed_kernels():
    case = BY_NAME["muon"]
    params = case.params()
    grads = gradients(params, 10)
    ours, _ = run(optim.muon(transposed=True), *jax.tree.map(lambda x: x.mT, (params, grads)))
    assert_same_run(case, params, jax.tree.map(lambda x: x.T, ours), run_torch(case, {}, params, grads)[0])


@pytest.mark.parametrize("per_leaf", [False, True])
@pytest.mark.parametrize("name", ["sgd", "adamw", "rmsprop"])
def test_a_cyclic_schedule_overwrites_the_momentum_as_torchs_does(name, per_leaf):
    case = BY_NAME[name]
    params = case.params()
    grads = gradients(params, 20)
    rate = schedules.one_cycle_lr(0.1, 21)
    ours, _ = run(getattr(optim, name)(dict.fromkeys(params, rate) if per_leaf else rate), params, grads)
    theirs, _ = run_torch(
        case, {}, params, grads, schedule=lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 21)
    )
    assert_same_run(case, params, ours, theirs)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("make", [optim.rprop, optim.asgd, optim.adafactor])
def test_a_step_that_cannot_be_rescaled_refuses_a_plateau_after_it(make):
    weight = jnp.ones(2)
    chained = optax.chain(make(0.1), schedules.reduce_lr_on_plateau(0.1))
    with pytest.raises(ValueError, match=f"optimizer=optim.{make.__name__}"):
        chained.update(weight, chained.init(weight), weight, value=1.0)
    whole = schedules.reduce_lr_on_plateau(0.1, optimizer=make)
    assert whole.update(weight, whole.init(weight), weight, value=1.0)[1].best == 1
