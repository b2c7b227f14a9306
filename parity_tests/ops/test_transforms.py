"""Every op under every transformation, against a Python loop over eager calls."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxgrad
from parity_tests.helpers import assert_close, assert_equal, mesh, normal, value_and_pullback
from parity_tests.ops.cases import CASES, A, ids, sample

every_case = pytest.mark.parametrize("case", CASES, ids=ids)
TRANSFORMS = ("jit", "remat", "vmap", "scan", "shard_map")


def transformed(name, fn, shared):
    """The last three map `fn(x, a)` over the first axis of `a`, and of `x` unless it is shared."""
    if name in ("jit", "remat"):
        return getattr(jax, name)(fn)
    if name == "vmap":
        return jax.vmap(fn, (None if shared else 0, 0))
    if name == "scan":
        return lambda x, a: jax.lax.map(lambda i: fn(x if shared else x[i], a[i]), jnp.arange(len(a)))
    return jax.shard_map(
        lambda x, a: fn(x if shared else x[0], a[0])[None],
        mesh=mesh(size=2),
        in_specs=(P() if shared else P("d"), P("d")),
        out_specs=P("d"),
    )


def check_nesting(case, names, shared):
    fn = plain = functools.partial(case.call, jaxgrad)
    for name in names:
        fn = transformed(name, fn, shared)
    lanes = (2,) * sum(name not in ("jit", "remat") for name in names)
    x, a = normal(1, (5,) if shared else (*lanes, 5)), np.asarray(0.3 + np.abs(normal(2, lanes)))
    g = normal(3, lanes + plain(jnp.ones(5), A).shape)
    values, grads = np.zeros_like(g), np.zeros_like(x)
    for lane in np.ndindex(lanes):
        at = () if shared else lane
        values[lane], grad = value_and_pullback(lambda x, a=a[lane]: plain(x, jnp.asarray(a)), x[at], g[lane])
        grads[at] += grad
    assert_close(jax.jit(lambda x, a: value_and_pullback(lambda x: fn(x, a), x, g))(x, a), (values, grads))


def test_every_public_op_has_a_row():
    assert {case.op for case in CASES} == set(jaxgrad.ops.__all__)


@pytest.mark.versions
@pytest.mark.sampled(2)
@every_case
@pytest.mark.parametrize("shared", [False, True], ids=["mapped", "shared"])
def test_all_five_transforms_nested(case, shared):
    order = np.random.default_rng([CASES.index(case), shared]).permutation(TRANSFORMS).tolist()
    # A nonlinear rule that nothing varies is applied once, to the sum: see the test below.
    check_nesting(case, order, shared and (case.linear or case.reads_a))


@pytest.mark.sampled(11)
@pytest.mark.parametrize("pair", list(itertools.permutations(TRANSFORMS, 2)), ids="-".join)
@pytest.mark.parametrize("name", ["scaled_gradient", "scaled_gradient_ext-shift"])
def test_every_order_of_two_transforms(name, pair):
    check_nesting(next(case for case in CASES if case.id == name), pair, shared=True)


@pytest.mark.parametrize("name", ["vmap", "scan", "shard_map"])
def test_a_shared_input_meets_each_scale_before_the_sum(name):
    fn = transformed(name, jaxgrad.scaled_gradient, shared=True)
    assert jax.grad(lambda x: fn(x, jnp.array([3.0, -1.0])).sum())(1.0) == 2


def test_scan_over_scales_multiplies_them():
    def chain(x):
        return jax.lax.scan(lambda x, s: (jaxgrad.scaled_gradient(x, s), None), x, jnp.array([2.0, 3.0]))[0]

    assert jax.grad(chain)(1.0) == 6


def test_a_nonlinear_rule_sees_the_sum_unless_an_argument_is_batched():
    def grad(limit):
        lanes = jax.vmap(
            lambda x, w, limit: w * jaxgrad.clip_gradient(x, None, limit),
            (None, 0, 0 if limit.ndim else None),
        )
        return jax.grad(lambda x: lanes(x, jnp.array([3.0, -2.5]), limit).sum())(1.0)

    assert grad(jnp.array(1.0)) == 0.5
    assert grad(jnp.ones(2)) == -1.5


@pytest.mark.versions
@pytest.mark.sampled(6)
@every_case
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_arrays(case, axis_type):
    x, fn = sample(), lambda x: case.call(jaxgrad, x, A)
    if case.op == "multi_tensor_scale":
        fn = lambda x: jaxgrad.multi_tensor_scale(x, jnp.asarray(A))  # noqa: E731
    both = jax.jit(lambda x: value_and_pullback(fn, x, fn(x) - 1))
    expected = both(x)
    with jax.set_mesh(mesh(axis_type)):
        assert_close(both(jax.device_put(x, P("d"))), expected)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    "name", ["scaled_gradient", "scale_fwd", "scaled_gradient_ext-shift", "lower_bound-identity_if_towards"]
)
def test_an_explicitly_sharded_argument_with_a_replicated_input(name, mapped):
    op = functools.partial(next(case for case in CASES if case.id == name).call, jaxgrad)
    gradient = jax.jit(jax.grad(lambda x, a: (jax.vmap(op, (None, 0)) if mapped else op)(x, a).sum()))
    x, a = 0.5 if mapped else normal(0, 4), normal(1, 4)
    expected = gradient(x, a)
    with jax.set_mesh(mesh("Explicit")):
        assert_close(gradient(x, jax.device_put(a, P("d"))), expected)


@pytest.mark.sampled(2)
@every_case
def test_forward_mode_and_hessian(case):
    x = jnp.asarray(sample()[1])

    def loss(x, **options):
        return jnp.sum(case.call(jaxgrad, x, A, **options) ** 3 + x**2)

    assert "custom_vjp" in str(jax.make_jaxpr(loss)(x))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(loss, (x,), (x,))
    if not case.linear:
        with pytest.raises(TypeError, match="forward-mode"):
            jax.hessian(loss)(x)
        with pytest.raises((TypeError, ValueError), match="forward_mode"):
            loss(x, forward_mode=True)
        return

    @jax.jit
    def derivatives(x):
        forward = functools.partial(loss, forward_mode=True)
        scanned = lambda x: jax.lax.map(loss, x[None]).sum()  # noqa: E731
        firsts = [jax.grad(loss), jax.grad(forward), jax.jacfwd(forward)]
        seconds = [
            jax.jacrev(jax.grad(loss)),
            jax.hessian(loss),
            jax.hessian(scanned),
            jax.jacfwd(jax.jacfwd(forward)),
        ]
        return [[fn(x) for fn in fns] for fns in (firsts, seconds)]

    for expected, *others in derivatives(x):
        assert_close(others, [expected] * len(others))


@pytest.mark.sampled(20)
@every_case
def test_lowers_for_accelerators(case, float32):
    def both(x, a):
        return value_and_pullback(lambda x: case.call(jaxgrad, x, a), x, case.call(jaxgrad, x, a))

    exported = jax.export.export(jax.jit(both), platforms=["cuda", "tpu"])(sample("float32"), np.float32(A))
    assert "custom_call" not in exported.mlir_module()


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "case",
    [
        c
        for c in CASES
        if c.op
        in (
            "scaled_gradient",
            "lower_bound",
            "quantize",
            "spike",
            "sanitize_gradient",
            "clip",
            "soft_round",
            "fake_quantize",
            "safe_norm",
            "map_gradient",
            "hard_softmax",
        )
    ],
    ids=ids,
)
def test_pytrees(case):
    tree = {
        "a": jnp.asarray(sample()),
        "b": (None, [jnp.ones((0, 2), jnp.float32), jnp.ones(3, jnp.bfloat16)]),
    }

    def total(tree):
        return sum(leaf.sum().astype(float) for leaf in jax.tree.leaves(tree))

    def leafwise(tree):
        return jax.tree.map(lambda x: case.call(jaxgrad, x, A), tree)

    def both(fn):
        return jax.jit(lambda tree: (fn(tree), jax.grad(lambda t: total(fn(t)))(tree)))(tree)

    actual, expected = both(lambda tree: case.call(jaxgrad, tree, A)), both(leafwise)
    assert jax.tree.structure(actual) == jax.tree.structure((tree, tree))
    assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("op", "slope"),
    [
        (lambda x: jaxgrad.scaled_gradient(x, 0.5), 0.5),
        (lambda x: jaxgrad.spike(x, slope=1.0), 0.25),
        (lambda x: jaxgrad.clip_gradient(x, -0.1, 0.1), 0.1),
        (lambda x: jaxgrad.lower_bound(x, 2.0), 0.0),
        (lambda x: jaxgrad.fake_quantize(x, 0.5, 0, 0, 15), 1.0),
    ],
)
def test_the_gradient_of_a_checkified_function(op, slope):
    def fn(x):
        checkify.check(x > 0, "never fails")
        return op(x)

    assert jax.grad(lambda x: checkify.checkify(fn)(x)[1])(1.0) == slope


def test_linear_transpose_gives_the_ops_gradient():
    def fn(x):
        return jaxgrad.scale_fwd(jaxgrad.scale_bwd(x, 3.0, forward_mode=True), 2.0, forward_mode=True)

    assert jax.linear_transpose(fn, 1.0)(1.0) == (3.0,)


@pytest.mark.versions
def test_ops_lower_inside_a_pallas_tpu_kernel(float32):
    from jax.experimental import pallas

    def kernel(source, target):
        target[...] = jaxgrad.clip(jaxgrad.scale_fwd(source[...], 2.0, forward_mode=True), -1.0, 1.0)

    x = jnp.ones((8, 128))
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    assert (
        "tpu_custom_call"
        in jax.export.export(jax.jit(pallas.pallas_call(kernel, shape)), platforms=["tpu"])(x).mlir_module()
    )
    assert (pallas.pallas_call(kernel, shape, interpret=True)(x) == 1).all()
