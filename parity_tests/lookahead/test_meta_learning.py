"""`unroll` with state, in NNX and with line searches. Meta-gradients are held to those of higher."""

import higher
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from sklearn.datasets import load_digits

import jaxgrad
from jaxgrad import optim, port
from parity_tests.helpers import TRAJECTORY, assert_close, assert_equal, normal
from parity_tests.torch_helpers import default_float64, tensor

IMAGES, LABELS = load_digits(return_X_y=True)
SUPPORT, QUERY = np.arange(30).reshape(3, 10), np.arange(30, 50)


def classifier():
    rngs, wide = nnx.Rngs(0), {"param_dtype": jnp.float64}
    first, last = nnx.Linear(64, 6, use_bias=False, **wide, rngs=rngs), nnx.Linear(6, 10, **wide, rngs=rngs)
    return nnx.Sequential(first, jaxgrad.nn.BatchNorm(6, **wide), jnp.tanh, last)


def loss(model, rows):
    logits = model(jnp.asarray(IMAGES)[rows] / 16)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.asarray(LABELS)[rows]).mean()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("method", ["MAML", "Meta-SGD"])
@default_float64()
def test_meta_gradients_with_batch_norm_equal_highers(method, remat):
    torch.manual_seed(0)
    nn, net = torch.nn, classifier()
    model = nn.Sequential(nn.Linear(64, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 10))
    port.match(model, net).copy_weights()
    params = list(model.parameters())
    rates = [tensor(0.1 + 0.02 * normal(1, p.shape if method == "Meta-SGD" else ()), True) for p in params]

    def torch_loss(model, rows):
        return nn.functional.cross_entropy(model(tensor(IMAGES[rows] / 16)), torch.tensor(LABELS[rows]))

    sgd = torch.optim.SGD([{"params": [p]} for p in params], 0.1)
    with higher.innerloop_ctx(model, sgd, copy_initial_weights=False, override={"lr": rates}) as (
        copy,
        inner,
    ):
        for rows in SUPPORT:
            inner.step(torch_loss(copy, rows))
        expected = torch.autograd.grad(torch_loss(copy, QUERY), params + rates)
        statistics = copy._modules["1"].running_mean, copy._modules["1"].running_var

    def laid_out(tensors):
        kernel, scale, shift, last, bias = (np.asarray(x.detach()).T for x in tensors)
        structure = jax.tree.structure(nnx.state(net, nnx.Param))
        return jax.tree.unflatten(structure, [kernel, shift, scale, bias, last])

    graph, weights, rest = nnx.split(net, nnx.Param, ...)

    def outer(weights, rates):
        start = nnx.merge(graph, weights, rest, copy=True)
        optimizer = nnx.Optimizer(start, optim.sgd(rates), wrt=nnx.Param)
        adapted, _, _ = jaxgrad.nn.unroll(optimizer, start, loss, SUPPORT, remat=remat)
        return loss(adapted, QUERY), (adapted.layers[1].mean[...], adapted.layers[1].var[...])

    actual, ours = jax.jit(jax.grad(outer, (0, 1), has_aux=True))(weights, laid_out(rates))
    assert_close(actual, (laid_out(expected[:5]), laid_out(expected[5:])), TRAJECTORY["float64"])
    assert_close(ours, statistics)


@pytest.mark.slow
def test_the_nnx_form_equals_a_loop_and_changes_only_the_given_random_streams():
    def fresh():
        model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(1)), classifier())
        return model, nnx.Optimizer(model, optim.adam(0.1, foreach=True), wrt=nnx.Param)

    def arrays(*objects):
        leaves = jax.tree.leaves(nnx.state(objects))
        return [x for x in leaves if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]

    (model, optimizer), (looped, its_optimizer), expected = fresh(), fresh(), []
    *result, losses = jaxgrad.nn.unroll(optimizer, model, loss, SUPPORT)
    for rows in SUPPORT:
        value, grads = nnx.value_and_grad(loss)(looped, rows)
        its_optimizer.update(looped, grads)
        expected.append(value)
    assert_close([losses, *arrays(*result)], [np.array(expected), *arrays(looped, its_optimizer)], 1e-9)
    untouched = fresh()
    nnx.update(untouched[0], nnx.state(looped, nnx.RngState))
    assert_equal(arrays(model, optimizer), arrays(*untouched))


def adapt(model):
    optimizer = nnx.Optimizer(model, optim.sgd(0.1), wrt=nnx.Param)
    return jaxgrad.nn.unroll(optimizer, model, lambda model, x: model(x).sum(), jnp.ones((3, 2)))[2].sum()


# How `adapt` is called, and how many masks the model's own stream has then given.
CALLS = {
    "eagerly": (adapt, 3),
    "jit of grad": (nnx.jit(nnx.grad(adapt)), 3),
    "vmap": (nnx.vmap(adapt, in_axes=None, axis_size=2), 3),
    "closed over by jit": (lambda model: jax.jit(lambda: adapt(model))(), 0),
    "closed over by vmap": (lambda model: jax.vmap(lambda x: x * adapt(model))(jnp.ones(2)), 0),
}


@pytest.mark.versions
@pytest.mark.sampled(3)
@pytest.mark.parametrize("how", CALLS)
def test_the_given_models_random_streams_advance_where_nnx_allows_it(how):
    rngs, (call, masks) = nnx.Rngs(0), CALLS[how]
    model = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    call(model)
    assert model.layers[1].rngs.count[...] == masks


@pytest.mark.parametrize("remat", [False, True])
def test_a_carry_is_passed_on_and_differentiated(remat):
    def final(target):
        def loss_fn(p, target, _):
            return ((p - target) ** 2 / 2, target), 2 * target

        tx, p = optim.sgd(0.5), jnp.zeros(())
        p, _, last, (_, seen) = jaxgrad.unroll(
            tx, loss_fn, p, tx.init(p), None, steps=3, carry=target, has_aux=True, remat=remat
        )
        return p, (last, seen)

    assert_equal(
        jax.grad(final, has_aux=True)(1.0),
        (np.array(1 / 8 + 2 / 4 + 4 / 2), (np.array(8), np.array([1, 2, 4]))),
    )
    with pytest.raises(TypeError, match=r"\(loss, carry\)"):
        jaxgrad.unroll(optim.sgd(), lambda p, c, _: p, 1.0, optim.sgd().init(1.0), None, steps=1, carry=None)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "tx",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9)),
    ],
    ids=["lbfgs", "polyak", "backtracking"],
)
def test_transformations_that_need_the_loss(tx):
    def bowl(p, batch):
        return (jnp.array([1.0, 5.0]) * (p - batch) ** 2).sum()

    p, batches = jnp.ones(2), jnp.array([0.0, 0.1, -0.1])
    actual, state = jaxgrad.unroll(tx, bowl, p, tx.init(p), batches)[0], tx.init(p)
    update = jax.jit(tx.update, static_argnames="value_fn")
    for batch in batches:
        value, grad = jax.value_and_grad(bowl)(p, batch)
        change, state = update(grad, state, p, value=value, grad=grad, value_fn=lambda p, b=batch: bowl(p, b))
        p = p + change
    assert_close(actual, p)
