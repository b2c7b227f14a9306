"""Finding the draws in a traced JAX program, and asking the host for their values.

The functions of `jax.random` are jitted, so a trace has them by name. Differentiation may have moved parts of
their bodies out of a loop, so their parameters are read off the operations inside, and not off their
operands.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback
from jax.extend.core import Literal

from jaxgrad._bridge.devices import is_key
from jaxgrad.parity._cause.frames import Frame, Stack, current_frames, frames_of, is_users
from jaxgrad.parity._float64.jaxprs import AnyJaxpr, Equation, body_and_constants, equations, inner_programs
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._judge.numbers import is_float

_DISTRIBUTIONS = {"_randint": "integer", "_shuffle": "permutation"} | {
    f"_{name}": name
    for name in (
        *("bernoulli", "uniform", "normal", "gumbel", "exponential", "laplace"),
        *("poisson", "gamma", "beta", "dirichlet"),
    )
}
_COMPARISONS = ("lt", "le", "gt", "ge")
Values = dict[Any, Any]
"""The arrays of a program's variables."""
Evaluate = Callable[[Sequence[Equation], Values], Values]
"""Runs equations in their real dtypes, and returns the variables with theirs added."""


@dataclasses.dataclass(eq=False)
class Site:
    """One place in a program that draws.

    Attributes:
        distribution: Empty if torch's values cannot be put in its place.
        callers: The user's frames, which are equal for the same draw in each layer.
        is_repeat: `remat` makes this draw a second time.
        is_attention: It is in Flax's attention.
        threshold: The variable that a uniform draw is compared with, and the later equations that make it.
        operand: Likewise for the first tensor of its size that it meets. For Gumbel noise those are logits.
    """

    eqn: Equation
    distribution: str
    location: Location | None
    callers: tuple[Frame, ...]
    is_repeat: bool
    is_attention: bool
    threshold: tuple[Any, list[Equation]] | None = None
    operand: tuple[Any, list[Equation]] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.eqn.outvars[0].aval.shape


Answer = Callable[[Site, np.ndarray, dict[str, np.ndarray]], np.ndarray]
"""Gives the values for a site, a key and, in the real run, what the program has computed around the draw."""


def _draws(eqn: Equation) -> bool:
    inside = (inner for program in inner_programs(eqn) for inner in equations(program))
    return any(x.primitive.name in ("random_bits", "random_gamma") for x in (eqn, *inside))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _needed_for(atoms: Sequence[Any], eqns: Sequence[Equation]) -> list[Equation]:
    wanted = set(_variables(atoms))
    needed = []
    for eqn in reversed(eqns):
        if not wanted.isdisjoint(eqn.outvars) or eqn.effects:
            wanted.update(_variables(eqn.invars))
            needed.append(eqn)
    return needed[::-1]


def _ahead_of_time(atom: Any, later: Sequence[Equation]) -> tuple[Any, list[Equation]] | None:
    """Return how to compute `atom` before the draw, unless it needs another one."""
    needed = _needed_for([atom], [eqn for eqn in later if not eqn.effects])
    with_effects = {var for eqn in later if eqn.effects for var in eqn.outvars}
    reads = {var for eqn in needed for var in _variables(eqn.invars)} | set(_variables([atom]))
    return None if any(map(_draws, needed)) or reads & with_effects else (atom, needed)


def _follow(site: Site, body: AnyJaxpr) -> None:
    """Note what the draw is compared with, and what it meets first."""
    index = next(i for i, eqn in enumerate(body.eqns) if eqn is site.eqn)
    later = body.eqns[index:]
    (drawn,) = site.eqn.outvars
    # A filled array, such as the zeros of dropout, says nothing about the place.
    filled = {
        eqn.outvars[0]
        for eqn in body.eqns
        if eqn.primitive.name == "broadcast_in_dim" and eqn.invars[0].aval.size == 1
    }
    derived = {drawn}
    for eqn in later[1:]:
        if derived.isdisjoint(_variables(eqn.invars)):
            continue
        if eqn.primitive.name == "transpose":  # What it meets from here on is in another layout.
            return
        others = [atom for atom in eqn.invars if isinstance(atom, Literal) or atom not in derived]
        arrays = [x for x in _variables(others) if x.aval.size > 1 and x not in filled]
        is_direct = any(atom is drawn for atom in eqn.invars)
        if eqn.primitive.name in _COMPARISONS and is_direct and site.distribution == "uniform" and others:
            site.threshold = site.threshold or _ahead_of_time(others[0], later)
        elif site.distribution == "gumbel" and eqn.primitive.name == "add" and is_direct and others:
            site.operand = _ahead_of_time(others[0], later)
            return
        elif arrays:
            met = [x for x in arrays if is_float(x.aval) and x.aval.size == drawn.aval.size]
            site.operand = _ahead_of_time(met[0], later) if met else None
            return
        derived.update(eqn.outvars)


def _site(eqn: Equation, callers: tuple[Equation, ...], body: AnyJaxpr) -> Site:
    frames = [*frames_of(eqn, *callers), *current_frames()]
    stack = Stack.of(frames)
    name = eqn.params.get("name", "")
    distribution = _DISTRIBUTIONS.get(name, "")
    of_jax = [frame.function for frame in stack.called if "random" in frame.file]
    operation = of_jax[0] if of_jax else name.strip("_") or "bits"
    # A host has no way into a `shard_map`, nor into another process. `choice` with probabilities searches
    # their running sum, which torch's result does not determine.
    is_out_of_reach = (
        jax.process_count() > 1
        or any(caller.primitive.name == "shard_map" for caller in callers)
        or (distribution == "uniform" and operation == "choice")
    )
    operands: list[Any] = [atom.aval for atom in eqn.invars]
    if is_out_of_reach or len(eqn.outvars) != 1 or not any(map(is_key, operands)):
        distribution = ""
    is_repeat = any("rematted_computation" in str(x.source_info.name_stack) for x in (eqn, *callers))
    users = tuple(frame for frame in frames if is_users(frame.file))
    is_attention = any(frame.function == "dot_product_attention_weights" for frame in stack.called)
    location = stack.location(operation)
    site = Site(
        eqn,
        distribution,
        location and dataclasses.replace(location, side="JAX"),
        users,
        is_repeat,
        is_attention,
    )
    if distribution:
        _follow(site, body)
    return site


def sites_in(jaxpr: AnyJaxpr, callers: tuple[Equation, ...] = ()) -> Iterator[Site]:
    """Yield those whose values are used, in the program's order."""
    body, _ = body_and_constants(jaxpr)
    for eqn in filter(_draws, _needed_for(body.outvars, body.eqns)):
        if eqn.params.get("name") in _DISTRIBUTIONS or not inner_programs(eqn):
            yield _site(eqn, callers, body)
        else:
            for program in inner_programs(eqn):
                yield from sites_in(program, (eqn, *callers))


def read(values: Values, atom: Any) -> Any:
    dtype = atom.aval.dtype
    return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]


def body_of(site: Site) -> AnyJaxpr:
    return body_and_constants(inner_programs(site.eqn)[0])[0]


def _last(site: Site, primitive: str) -> Equation:
    return next(eqn for eqn in reversed(body_of(site).eqns) if eqn.primitive.name == primitive)


def standard_uniform(site: Site) -> tuple[Any, list[Equation]]:
    """Return the variable that is uniform between 0 and 1, and the equations that scale it to the range."""
    eqns = body_of(site).eqns
    (between_1_and_2,) = _last(site, "bitcast_convert_type").outvars
    (standard,) = next(eqn for eqn in eqns if any(x is between_1_and_2 for x in eqn.invars)).outvars
    others = [eqn for eqn in eqns if eqn.outvars[0] is not standard]
    return standard, _needed_for(body_of(site).outvars, others)


def permuted(site: Site, operands: Sequence[Any], order: Array) -> Array:
    shuffled = next(x for x, var in zip(operands, site.eqn.invars, strict=True) if not is_key(var.aval))
    axis = _last(site, "sort").params["dimension"]
    return jnp.take_along_axis(jnp.broadcast_to(shuffled, site.shape), order, axis)


def surroundings(site: Site, operands: Sequence[Any], values: Values, evaluate: Evaluate) -> dict[str, Any]:
    """Return the draw's parameters and its operand. `values` are those of the program before the draw."""
    body, consts = body_and_constants(inner_programs(site.eqn)[0])
    given = dict(zip([*body.constvars, *body.invars], [*consts, *operands], strict=True))

    def inside(atom: Any) -> Any:
        return read(evaluate(_needed_for([atom], body.eqns), given), atom)

    seen = {}
    if site.distribution == "bernoulli":
        seen["probability"] = inside(body.eqns[-1].invars[-1])
    elif site.distribution == "integer":
        seen["low"] = inside(_last(site, "add").invars[0]).astype(jnp.float32)
        seen["high"] = seen["low"] + inside(_last(site, "rem").invars[1]).astype(jnp.float32)
    elif site.distribution == "uniform":
        standard, scaling = standard_uniform(site)
        for name, end in (("from", 0), ("to", 1)):
            ends = evaluate(scaling, given | {standard: jnp.full(site.shape, end, standard.aval.dtype)})
            seen[name] = ends[body.outvars[0]]
    elif site.distribution in ("poisson", "gamma", "beta", "dirichlet"):
        seen.update(zip(("parameter", "second parameter"), filter(is_float, operands), strict=False))
    for name, ahead in (("threshold", site.threshold), ("operand", site.operand)):
        if ahead is not None:
            atom, eqns = ahead
            seen[name] = read(evaluate(eqns, values), atom)
    return {name: jnp.asarray(x).astype(jnp.float32) for name, x in seen.items()}


def _on_host(answer: Answer, site: Site, dtype: Any, key: Any, seen: dict[str, Any]) -> np.ndarray:
    values = answer(site, np.asarray(key), {name: np.asarray(x) for name, x in seen.items()})
    values = np.array(values, dtype, order="C")
    return values[..., None].view(np.uint32) if dtype == np.float64 else values


def asked(answer: Answer, site: Site, operands: Sequence[Any], seen: dict[str, Any] | None) -> Array:
    """Return the standard values that the host gives. With `seen`, it is asked in the program's order."""
    key = jax.random.key_data(next(filter(is_key, operands)))
    own = site.eqn.outvars[0].aval.dtype
    dtype: Any = np.float64 if jax.config.jax_enable_x64 else np.float32  # type: ignore[attr-defined]
    if site.distribution == "permutation" or not is_float(site.eqn.outvars[0].aval):
        dtype = bool if site.distribution == "bernoulli" and own.kind == "b" else np.int32
    # A callback may run in a thread without x64, so float64 travels as its bits.
    is_wide = dtype == np.float64
    result = jax.ShapeDtypeStruct(
        (*site.shape, 2) if is_wide else site.shape, np.uint32 if is_wide else dtype
    )
    callback = functools.partial(_on_host, answer, site, dtype)
    if seen is None:
        values = jax.pure_callback(callback, result, key, {})
    else:
        values = io_callback(callback, result, key, seen, ordered=True)
    return lax.bitcast_convert_type(values, dtype) if is_wide else values
