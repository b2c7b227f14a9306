"""What the checks rely on in JAX, and JAX does not document. These only trace, and compile nothing.

If one fails under a new JAX, mend the function of `_jax_internals.py` that it calls.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgrad.parity import _jax_internals as internals
from jaxgrad.parity._float64.jaxprs import equations_inside, needed_for, traced, walk

pytestmark = [pytest.mark.versions, pytest.mark.usefixtures("float32")]
X = np.ones((2, 3), np.float32)
KEY = jax.eval_shape(lambda: random.key(0))


def program(fn, *arguments):
    return traced(fn, *arguments)[0]


def visits(primitive, fn, *arguments):
    return [visit for visit in walk(program(fn, *arguments)) if visit.eqn.primitive.name == primitive]


def with_custom_jvp(x):
    fn = jax.custom_jvp(lambda x: lax.sin(x))
    fn.defjvp(lambda xs, dxs: (fn(*xs), dxs[0]))
    return fn(x)


def with_custom_vjp(x):
    fn = jax.custom_vjp(lambda x: lax.sin(x))
    fn.defvjp(lambda x: (fn(x), None), lambda _, g: (g,))
    return fn(x)


@pytest.mark.parametrize("fn", [jax.jit(lax.sin), jax.checkpoint(lax.sin), with_custom_jvp, with_custom_vjp])
def test_calls_are_known_and_show_their_programs(fn):
    (visit,) = visits("sin", fn, X)
    assert {caller.primitive.name for caller in visit.callers} <= set(internals.CALLS)


def test_the_names_of_other_primitives():
    def names(fn):
        return {visit.eqn.primitive.name for visit in walk(program(fn, X))}

    whole = NamedSharding(Mesh(jax.devices()[:1], "x"), PartitionSpec())
    placed = names(lambda x: lax.with_sharding_constraint(jax.device_put(x, whole), whole))
    assert placed and placed <= set(internals.PLACEMENTS)
    assert names(lambda x: jax.pure_callback(np.sin, x, x)) <= set(internals.FOREIGN_CALLS)
    assert internals.GRADIENT_SUM in names(jax.grad(lambda x: (lax.sin(x) * x).sum()))


def test_the_operands_of_a_scan():
    def scanned(w, x):
        return lax.scan(lambda carry, row: ((carry[1] * w, carry[0] + row), row), (w, w), x)

    (visit,) = visits("scan", scanned, X[0], X)
    assert internals.scan_operands(visit.eqn) == (1, 2)


def test_dtypes_without_numbers():
    dtypes = KEY.dtype, jax.dtypes.float0, np.dtype(bool), np.dtype(jnp.bfloat16)
    assert [internals.holds_numbers(str(dtype)) for dtype in dtypes] == [False, False, True, True]


def loss(x):
    return lax.exp(x).sum()


@pytest.mark.parametrize(
    ("fn", "primitive", "expected"),
    [
        (loss, "exp", (False, False, False, 0)),
        (jax.grad(loss), "exp", (True, False, False, 0)),
        (jax.grad(loss), "mul", (True, True, False, 0)),
        (jax.vmap(jax.grad(loss)), "exp", (True, False, False, 1)),
        (jax.grad(lambda x: jax.vmap(loss)(x).sum()), "exp", (True, False, False, 0)),
    ],
)
def test_transformations_show_in_an_equation(fn, primitive, expected):
    (visit,) = visits(primitive, fn, X)
    assert internals.transformations_of(visit.eqn) == expected


def test_what_remat_repeats_is_marked():
    def is_recomputed(visit):
        return any(internals.transformations_of(x).is_recomputed for x in (visit.eqn, *visit.callers))

    found = visits("exp", jax.value_and_grad(jax.checkpoint(loss)), X)
    assert list(map(is_recomputed, found)) == [False, True]


def test_a_named_scope_keeps_its_text():
    (visit,) = visits("exp", jax.named_scope("jaxgrad.adam[eps=1e-08,beta1=0.9]")(loss), X)
    assert "jaxgrad.adam[eps=1e-08,beta1=0.9]" in internals.scope_path(visit.eqn)


def test_an_equation_knows_its_line_and_its_place_in_that():
    class Layer:
        def __call__(self, x):
            return lax.exp(x) + lax.exp(x)

    first, second = (visit.eqn for visit in visits("exp", Layer(), X))
    code = Layer.__call__.__code__
    assert (__file__, code.co_firstlineno + 1, code.co_qualname) in internals.source_lines(first)
    assert (
        dict(internals.source_instructions(first))[code] != dict(internals.source_instructions(second))[code]
    )


DRAWS = {
    "bernoulli": lambda key: random.bernoulli(key, 0.25, (3,)),
    "beta": lambda key: random.beta(key, 2.0, 3.0),
    "dirichlet": lambda key: random.dirichlet(key, X[0]),
    "exponential": random.exponential,
    "gamma": lambda key: random.gamma(key, 2.0),
    "gumbel": random.gumbel,
    "integer": lambda key: random.randint(key, (), 2, 7),
    "laplace": random.laplace,
    "normal": random.normal,
    "permutation": lambda key: random.permutation(key, X, axis=1, independent=True),
    "poisson": lambda key: random.poisson(key, 2.0),
    "uniform": lambda key: random.uniform(key, (), minval=10, maxval=12),
}


def random_call(distribution):
    eqns = program(DRAWS[distribution], KEY).eqns
    (eqn,) = [x for x in eqns if internals.DISTRIBUTIONS.get(internals.jitted_name(x)) == distribution]
    return eqn


def helper_of(distribution):
    return internals.body_of(internals.inner_programs(random_call(distribution))[0])


def maker_of(var, body):
    return needed_for([var], body.eqns)[-1]


@pytest.mark.parametrize("distribution", internals.DISTRIBUTIONS.values())
def test_each_distribution_is_one_named_call(distribution):
    eqn = random_call(distribution)
    assert any(inner.primitive.name in internals.RANDOM_SOURCES for inner in equations_inside(eqn))
    assert any(internals.is_in_jax_random(file) for file, _, _ in internals.source_lines(eqn))
    assert not internals.is_in_jax_random(inspect.getfile(lax.sin))


def operands_behind(atom, body):
    """Return the positions of the helper's operands that a value is computed from. The key is the first."""
    read = [atom, *(x for eqn in needed_for([atom], body.eqns) for x in eqn.invars)]
    return [i for i, var in enumerate(body.invars) if any(x is var for x in read)]


def test_where_the_helpers_have_their_parameters():
    bernoulli = helper_of("bernoulli")
    assert bernoulli.eqns[-1].primitive.name == "lt"
    (high,) = program(lambda key: random.bernoulli(key, 0.25, mode="high"), KEY).eqns
    for helper, is_high in ((bernoulli, False), (internals.body_of(internals.inner_programs(high)[0]), True)):
        probability, has_more_digits = internals.bernoulli_probability(helper)
        assert (operands_behind(probability, helper), has_more_digits) == ([1], is_high)

    for draw in (random.gamma, random.loggamma):
        eqn = program(lambda key, draw=draw: draw(key, 2.0), KEY).eqns[-1]
        assert any(map(internals.is_in_log_space, equations_inside(eqn))) == (draw is random.loggamma)

    randint = helper_of("integer")
    low, count = internals.integer_range(randint)
    assert (operands_behind(low, randint), operands_behind(count, randint)) == ([1], [1, 2])

    uniform = helper_of("uniform")
    standard = internals.standard_uniform(uniform)
    subtraction = maker_of(standard, uniform)
    assert (subtraction.primitive.name, subtraction.invars[1].val) == ("sub", 1)
    assert operands_behind(standard, uniform) == [0]

    assert internals.shuffled_axis(helper_of("permutation")) == 1


def test_where_choice_looks_its_numbers_up():
    body = internals.body_of(program(lambda key, p: random.choice(key, 3, p=p), KEY, X[0]))
    (sums,) = [x for x in map(internals.searched_sums, body.eqns) if x is not None]
    assert internals.summed_probabilities(maker_of(sums, body)) is body.invars[1]


def test_what_the_lowered_text_leaves_out():
    def is_self_contained(fn):
        return internals.is_self_contained(jax.jit(fn).lower(X).as_text())

    assert is_self_contained(lax.sin)
    assert not is_self_contained(lambda x: jax.pure_callback(np.sin, x, x))


def test_what_the_text_of_parameters_leaves_out():
    def text(fn):
        return internals.parameters_as_text(program(fn, X).eqns[-1])

    assert None is not text(lambda x: x.sum(0)) != text(lambda x: x.sum(1))
    assert text(lambda x: jax.pure_callback(np.sin, x, x)) is None
    assert text(lambda x: lax.cond(x[0, 0] > 0, lax.sin, lax.cos, x)) is None
