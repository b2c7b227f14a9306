"""Marks on what enters and leaves a JAX layer. They stay in the trace, through scan, vmap and grad."""

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgrad.parity._float64.interpreter import CALLS
from jaxgrad.parity._float64.jaxprs import AnyJaxpr, inner_programs, scan_order
from jaxgrad.parity._judge.numbers import is_float

OUTPUT = -1


class Tap(NamedTuple):
    """A place in the program. A scan passes it once in each iteration."""

    twin: str
    serial: int
    """The same for the marks of one call."""
    position: int
    """Of the argument, or `OUTPUT`."""
    is_gradient: bool = False


class Visit(NamedTuple):
    site: Tap
    iteration: tuple[int, ...] = ()


tap_p = Primitive("jaxgrad_tap")
_tangent_p = Primitive("jaxgrad_tapped_tangent")


def _batched(primitive: Primitive, xs: Sequence[Any], axes: Sequence[int], *, site: Tap) -> tuple[Any, int]:
    """torch has the batch first, so that is where a mapped axis goes."""
    return primitive.bind(jnp.moveaxis(xs[0], axes[0], 0), site=site), 0


for _primitive in (tap_p, _tangent_p):
    _primitive.def_impl(lambda x, *, site: x)
    _primitive.def_abstract_eval(lambda x, *, site: x)
    mlir.register_lowering(_primitive, lambda context, x, *, site: [x])
    batching.primitive_batchers[_primitive] = functools.partial(_batched, _primitive)
# A tangent has a mark of its own, whose transpose marks the gradient.
ad.defjvp(tap_p, lambda tangent, x, *, site: _tangent_p.bind(tangent, site=site))
ad.deflinear2(_tangent_p, lambda g, x, *, site: [tap_p.bind(g, site=site._replace(is_gradient=True))])

_SERIALS = itertools.count()
SEEN = contextvars.ContextVar[list[tuple[Tap, tuple[int, ...]]] | None]("seen", default=None)
"""Where the marks are listed as they are made, for a model that raises before its trace is finished."""


def tapped_call(twin: str, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    serial = next(_SERIALS)
    marked = dict[int, Any]()

    def mark(x: Any, position: int) -> Any:
        if not isinstance(x, jax.Array) or not is_float(x):
            return x
        if id(x) not in marked:
            site = Tap(twin, serial, position)
            if (seen := SEEN.get()) is not None:
                seen.append((site, x.shape))
            marked[id(x)] = tap_p.bind(x, site=site)
        return marked[id(x)]

    output = call(*(mark(x, i) for i, x in enumerate(args)), **kwargs)
    marked.clear()
    if type(output) is tuple and output:
        return mark(output[0], OUTPUT), *output[1:]
    return mark(output, OUTPUT)


def visits(jaxpr: AnyJaxpr, iteration: tuple[int, ...] = ()) -> Iterator[tuple[Visit, tuple[int, ...]]]:
    """With their shapes, in the order of the run. Marks under `cond` and `while_loop` are left out."""
    for eqn in jaxpr.eqns:
        if eqn.primitive is tap_p:
            yield Visit(eqn.params["site"], iteration), eqn.outvars[0].aval.shape
        elif eqn.primitive.name in CALLS:
            yield from visits(inner_programs(eqn)[0], iteration)
        elif eqn.primitive.name == "scan" and next(visits(eqn.params["jaxpr"]), None):
            for i in scan_order(eqn):
                yield from visits(eqn.params["jaxpr"], (*iteration, i))
