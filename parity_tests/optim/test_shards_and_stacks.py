"""Rules that see a whole matrix, when a leaf is a shard of one or a stack of many."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad
from jaxgrad import optim
from parity_tests.helpers import MUON, TRAJECTORY, assert_close, mesh, normal
from parity_tests.optim.cases import BY_NAME, displacement, gradients, run, take_steps
from parity_tests.optim.live import run_torch

WHOLE = {
    "clip": lambda shard_axis=0, **k: optax.chain(optim.clip_grad_norm(0.1, **k), optim.sgd(1.0)),
    "clip-max": lambda shard_axis=0, **k: optax.chain(optim.clip_grad_norm(0.1, np.inf, **k), optim.sgd(1.0)),
    "muon": functools.partial(optim.muon, 0.1),
    "adafactor": functools.partial(optim.adafactor, 0.1),
    "transformers_adafactor": optim.transformers_adafactor,
}
PARAMS = {"rows": normal(0, (8, 3)), "columns": normal(1, (3, 8)), "copied": normal(2, (2, 3))}
SPECS = {"rows": jax.P("d"), "columns": jax.P(None, "d"), "copied": jax.P()}


def on_shards(tx):
    by_step = {name: jax.P(None, *spec) for name, spec in SPECS.items()}
    sharded = jax.shard_map(
        lambda p, g: take_steps(tx, p, g)[0], mesh=mesh(), in_specs=(SPECS, by_step), out_specs=SPECS
    )
    return jax.jit(sharded)(PARAMS, gradients(PARAMS, 3))


@pytest.mark.versions
@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", WHOLE)
def test_shards_take_the_whole_arrays_steps(name):
    found = on_shards(WHOLE[name](axis_name="d", shard_axis={"rows": 0, "columns": -1, "copied": 0}))
    expected, _ = run(WHOLE[name](), PARAMS, gradients(PARAMS, 3))
    tolerance = MUON if name == "muon" else TRAJECTORY["float64"]
    assert_close(displacement(found, PARAMS), displacement(expected, PARAMS), tolerance)


@pytest.mark.parametrize("name", WHOLE)
def test_arrays_that_differ_between_devices_need_an_axis_name(name):
    def traced(tx):
        step = jax.shard_map(
            lambda g: tx.update(g, tx.init(g), g)[0], mesh=mesh(), in_specs=jax.P("d"), out_specs=jax.P("d")
        )
        return jax.eval_shape(step, PARAMS["rows"])

    with pytest.raises(ValueError, match="pass axis_name='d'"):
        traced(WHOLE[name]())
    assert traced(WHOLE[name](axis_name=())).shape == (8, 3)


@pytest.mark.versions
@pytest.mark.sampled(2)
@pytest.mark.parametrize("way", ["pmap", "shard_map", "unchecked"])
@pytest.mark.parametrize("name", WHOLE)
def test_averaged_gradients_need_no_axis_name(name, way):
    tx, weight, grads = WHOLE[name](), PARAMS["rows"], normal(3, (4, 1, 8, 3))

    def step(own):
        return tx.update(jax.lax.pmean(own, "d").reshape(8, 3), tx.init(weight), weight)[0]

    if way == "pmap":
        found = jax.pmap(step, "d")(grads)[0]
    else:
        specs = {"in_specs": jax.P("d"), "out_specs": jax.P()}
        found = jax.jit(jax.shard_map(step, mesh=mesh(), check_vma=way == "shard_map", **specs))(grads)
    expected, _ = jax.jit(tx.update)(grads.mean((0, 1)), tx.init(weight), weight)
    assert_close(found, expected, MUON if name == "muon" else TRAJECTORY["float64"])


def test_the_norm_counts_a_copied_leaf_once():
    norm = jax.shard_map(
        lambda g: optim.grad_norm(g, axis_name="d"), mesh=mesh(), in_specs=(SPECS,), out_specs=jax.P()
    )
    assert_close(norm(PARAMS), np.sqrt(sum((x**2).sum() for x in PARAMS.values())))


# The shape, its axes, and what gives torch's matrices as (matrix, outputs, inputs).
ARRANGED = {
    "layers": ((2, 3, 5), (1, 2), lambda x: x.mT),
    "experts in layers": ((2, 2, 5, 3), (-1, -2), lambda x: x.reshape(4, 5, 3)),
    "query": ((3, 2, 4), (0, (1, 2)), lambda x: x.reshape(1, 3, 8).mT),
    "stacked out": ((2, 2, 4, 3), ((1, 2), 3), lambda x: x.reshape(2, 8, 3).mT),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ARRANGED)
def test_muon_steps_each_matrix_of_a_leaf_as_torch(name):
    shape, axes, matrices = ARRANGED[name]
    params = {"w": normal(0, shape)}
    grads = gradients(params, 3)
    found, _ = run(optim.muon(0.1, matrix_axes={"w": axes}), params, grads)
    apart = dict(enumerate(matrices(params["w"])))
    their_grads = dict(enumerate(np.stack([matrices(g) for g in grads["w"]], 1)))
    expected, _ = run_torch(BY_NAME["muon"], {"lr": 0.1}, apart, their_grads)
    ours = dict(enumerate(matrices(np.asarray(found["w"]))))
    assert_close(displacement(ours, apart), displacement(expected, apart), MUON)


@pytest.mark.parametrize(
    ("axes", "message"),
    [(None, "name its axes in matrix_axes="), ((0, 0), "not different axes"), ((0, 3), "not different axes")],
)
def test_axes_that_do_not_fit_are_refused(axes, message):
    with pytest.raises(ValueError, match=message):
        optim.muon(matrix_axes=axes).init({"blocks": jnp.ones((4, 8, 8))})


def test_the_op_that_clips_a_norm_takes_that_of_the_whole_or_refuses():
    def slope(**options):
        local = jax.grad(lambda x: jaxgrad.clip_gradient_norm(x, 1.0, **options).sum())
        return jax.shard_map(local, mesh=mesh(), in_specs=jax.P("d"), out_specs=jax.P("d"))(np.ones(16))

    assert_close(slope(axis_name="d"), np.full(16, 1 / (4 + 1e-6)))
    assert_close(slope(axis_name=()), np.full(16, 1 / (2 + 1e-6)))
    with pytest.raises(ValueError, match="axis_name='d'"):
        slope()


@pytest.mark.parametrize(
    ("tree", "options"),
    [
        (lambda w: nnx.State({"kernel": nnx.Param(w)}), {}),
        (lambda w: {"params": {"Dense_0": {"kernel": w}}}, {}),
        (lambda w: {"net/linear": {"w": w}}, {"transposed": True}),
    ],
    ids=["nnx", "linen", "haiku"],
)
def test_muon_steps_a_kernel_as_torch_steps_its_weight(tree, options):
    weight = normal(0, (8, 2))
    grads = gradients({"w": weight}, 1)["w"]
    expected, _ = run_torch(BY_NAME["muon"], {}, {"w": weight}, {"w": grads})
    found, _ = run(optim.muon(**options), tree(weight.T), tree(grads.mT))
    assert_close(jax.tree.leaves(found)[0].T - weight, expected["w"] - weight, MUON)
    if options:
        with pytest.raises(ValueError, match="transposed=True"):
            optim.muon().init(tree(weight.T))
        assert optim.muon(adjust_lr_fn="match_rms_adamw").init(tree(weight.T)).count == 0


@pytest.mark.parametrize("window", [(3,), (3, 2), (2, 3, 2)])
def test_adafactor_steps_a_flax_convolution_as_torch_or_refuses(window):
    theirs = {"kernel": normal(0, (5, 4, *window)), "table": normal(1, (2, 3, 4))}
    grads = gradients(theirs, 3)
    expected, _ = run_torch(BY_NAME["adafactor"], {}, theirs, grads)

    def in_flax(tree):
        first = tree["kernel"].ndim - len(window) - 2
        return tree | {"kernel": np.moveaxis(tree["kernel"], (first, first + 1), (-1, -2))}

    found, _ = run(optim.adafactor(transposed=True), in_flax(theirs), in_flax(grads))
    assert_close(found, in_flax(expected))
    for make in (optim.adafactor, optim.transformers_adafactor):
        with pytest.raises(ValueError, match=r"params\['kernel'\].*transposed=True"):
            make().init(in_flax(theirs))
        with pytest.raises(ValueError, match="kernels with heads"):
            make(transposed=True).init({"query": {"kernel": np.ones((4, 2, 2))}})
