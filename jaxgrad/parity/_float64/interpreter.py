"""Evaluating a traced JAX program with all its arithmetic in float64.

Giving the port float64 inputs would not do, since it may cast them, or close over float32 arrays. So the port
is traced with its real dtypes, and this interpreter takes the equations one by one, with each float dtype in
their parameters replaced by float64. In

    jnp.exp(x.astype(jnp.bfloat16)).astype(jnp.float32)

both casts then do nothing, and `exp` runs in float64. The interpreter is JAX code, so it can be jitted.

It can also compute the real dtypes, for two purposes. Alone, they are the real run of a port that gets its
random numbers from the host. Beside float64, they decide every comparison and rounding for both. The distance
between the two results is then the port's rounding error, without the effect of any branch that this flipped.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, Var
from jax.sharding import AbstractMesh, NamedSharding
from jax.typing import ArrayLike

from jaxgrad._numerics import narrow
from jaxgrad.parity._draws import jax_side as draws
from jaxgrad.parity._float64.host import Host
from jaxgrad.parity._float64.jax_settings import is_float64_on_host
from jaxgrad.parity._float64.jaxprs import STEPS, is_ref, reads_only_high_bits, rounds_to
from jaxgrad.parity._jax_internals import (
    CALLS,
    FOREIGN_CALLS,
    PLACEMENTS,
    AnyJaxpr,
    Atom,
    Equation,
    body_and_constants,
    body_of,
    inner_programs,
    scan_operands,
    type_of,
)
from jaxgrad.parity._judge.numbers import is_float, is_float_dtype

_SCATTERS: dict[str, Callable[..., Array]] = {
    "scatter-add": lax.scatter_add,
    "scatter-sub": lax.scatter_sub,
    "scatter-mul": lax.scatter_mul,
    "scatter-min": lax.scatter_min,
    "scatter-max": lax.scatter_max,
}
# In another dtype these would mean something else, or not run at all.
_BOUND_TO_DTYPE = ("bitcast_convert_type", "nextafter", *FOREIGN_CALLS)
# These can make floats without being given any.
_MAKING_FLOATS = ("iota", "convert_element_type")

Params = dict[str, Any]
"""The parameters of an equation."""


class WideAndReal(NamedTuple):
    """One variable, in float64 and in its real dtype.

    Each is an array of JAX or NumPy, an `OnDisk`, or None if that precision is not computed.
    """

    wide: Any
    real: Any = None

    @property
    def lead(self) -> Array:
        """The value that control flow goes by. If both are computed, they agree on it."""
        return self.real if self.wide is None else self.wide


def wider(dtype: np.dtype) -> np.dtype:
    return np.dtype(complex if dtype.kind == "c" else float)


def widened(x: Array) -> Array:
    return x.astype(wider(x.dtype)) if is_float(x) else x


def _truncated(x: Array, dtype: np.dtype) -> Array:
    """Round `x` to `dtype` towards zero, which changes none of the bits that stay."""
    nearest = jnp.asarray(x).astype(dtype)
    is_larger = jnp.abs(lax.optimization_barrier(nearest).astype(x.dtype)) > jnp.abs(x)
    return jnp.where(is_larger, jnp.nextafter(nearest, jnp.zeros_like(nearest)), nearest)


def _bind(eqn: Equation, operands: Sequence[ArrayLike], params: Params) -> list[Array]:
    """Apply the equation's primitive."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _bind_unsharded(eqn: Equation, operands: Sequence[Array], params: Params) -> list[Array]:
    """Apply it to whole arrays, on the one device that they are on."""
    if eqn.primitive.name in PLACEMENTS:
        return list(operands)
    params = {key: None if isinstance(x, NamedSharding) else x for key, x in params.items()}
    with eqn.ctx.manager, jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _evaluate_as_traced(eqns: Sequence[Equation], given: draws.Values) -> draws.Values:
    values = dict(given)
    for eqn in eqns:
        operands = [draws.read(values, atom) for atom in eqn.invars]
        values.update(zip(eqn.outvars, _bind(eqn, operands, eqn.params), strict=True))
    return values


def _wide_params(params: Params) -> Params:
    changed = dict(params)
    for key, value in params.items():
        if isinstance(value, np.dtype) and is_float_dtype(value):
            changed[key] = wider(value)
    if "precision" in params:  # It may ask for bfloat16 or TF32.
        changed["precision"] = None
    return changed


def _convolution(x: Array, kernel: Array, params: Params) -> Array:
    """Take it in the one form for which XLA's CPU has a library in float64, and is 100 times faster.

    That form has two spatial axes, and an input that is padded and dilated already.
    """
    dimensions = params["dimension_numbers"]
    spatial_axes = dimensions.lhs_spec[2:]
    padding = [(0, 0, 0)] * x.ndim
    for axis, ends, dilation in zip(spatial_axes, params["padding"], params["lhs_dilation"], strict=True):
        padding[axis] = (*ends, dilation - 1)
    # Without the barrier, XLA would move the padding back into the convolution.
    x = lax.optimization_barrier(lax.pad(x, jnp.zeros((), x.dtype), padding))

    added_axes = tuple(range(x.ndim, 4))
    ones = (1,) * len(added_axes)
    rank = len(spatial_axes) + len(added_axes)
    plain = {
        "window_strides": (*params["window_strides"], *ones),
        "rhs_dilation": (*params["rhs_dilation"], *ones),
        "padding": ((0, 0),) * rank,
        "lhs_dilation": (1,) * rank,
        "dimension_numbers": lax.ConvDimensionNumbers(*((*axes, *added_axes) for axes in dimensions)),
    }
    y = lax.conv_general_dilated_p.bind(
        lax.expand_dims(x, added_axes), lax.expand_dims(kernel, added_axes), **params | plain
    )
    return lax.squeeze(y, added_axes)


def _uses_refs(eqn: Equation) -> bool:
    return any(map(is_ref, (*eqn.invars, *eqn.outvars)))


@dataclasses.dataclass
class Interpreter:
    """Call it with a program and its arguments. For `wide`, x64 has to be enabled.

    Attributes:
        constants: The float64 value of each constant, by the `id` of its literal or variable.
        deliberate: The dtypes that a cast really rounds to.
        wide: Compute in float64.
        follow: Compute in the real dtypes. Float64 then takes every branch that those take.
        host: Gives the random draws their values, and is shown the variables that it asks for.
        fallback_reason: Why some operation has no float64, or empty.
    """

    constants: Mapping[int, ArrayLike]
    deliberate: frozenset[np.dtype]
    wide: bool = True
    follow: bool = False
    host: Host | None = None
    fallback_reason: str = ""

    # A whole program

    def __call__(self, jaxpr: AnyJaxpr, arguments: Sequence[WideAndReal]) -> list[WideAndReal]:
        body = body_of(jaxpr)
        values = self._initial_values(jaxpr, arguments)
        for eqn in body.eqns:
            inputs = self._read(values, eqn.invars)
            call = self._replayed_call(eqn)
            if call is not None and not self.wide:
                results = self._first_draw(call, inputs, values)
            else:
                results = self.equation(eqn, inputs, reads_only_high_bits(eqn, body))
            values.update(zip(eqn.outvars, results, strict=True))
        if self.host is not None:
            shown = {var: value.lead for var, value in values.items() if var in self.host.shown}
            if shown:
                self.host.show(shown)
        return self._read(values, body.outvars)

    def _initial_values(self, jaxpr: AnyJaxpr, arguments: Sequence[WideAndReal]) -> dict[Var, WideAndReal]:
        body, consts = body_and_constants(jaxpr)
        values = {var: self.constant(var, x) for var, x in zip(body.constvars, consts, strict=True)}
        values.update(zip(body.invars, arguments, strict=True))
        return values

    def _read(self, values: Mapping[Var, WideAndReal], atoms: Sequence[Atom]) -> list[WideAndReal]:
        return [self.constant(x, x.val) if isinstance(x, Literal) else values[x] for x in atoms]

    def constant(self, atom: Atom, value: ArrayLike) -> WideAndReal:
        if not isinstance(value, Array):  # A Python number would take x64's default dtype.
            value = np.array(value, type_of(atom).dtype)
        return self._as_computed(self.constants.get(id(atom), value), value)

    def _as_computed(self, wide: ArrayLike, real: ArrayLike) -> WideAndReal:
        """Keep only the precisions that this interpreter computes."""
        return WideAndReal(wide if self.wide else None, real if self.follow else None)

    # One equation

    def equation(
        self, eqn: Equation, inputs: list[WideAndReal], truncates: bool = False
    ) -> list[WideAndReal]:
        """Return its results. `truncates` says that it `reads_only_high_bits`."""
        if self.wide and truncates:
            (operand,) = inputs
            inputs = [WideAndReal(_truncated(operand.wide, type_of(eqn.invars[0]).dtype), operand.real)]
        if (call := self._replayed_call(eqn)) is not None:
            return self._draw(call, inputs)
        if self._can_run_as_traced(eqn):
            return self._in_real_dtypes(eqn, inputs)
        if (rule := _RULES_WITH_PROGRAMS.get(eqn.primitive.name)) is not None:
            return rule(self, eqn, inputs)
        if not eqn.outvars and not _uses_refs(eqn):  # Printing and the like.
            return []
        if not self.wide:
            return self._in_real_dtypes(eqn, inputs)
        if self.follow:
            return self._in_both_precisions(eqn, inputs)
        return list(map(WideAndReal, self._in_float64(eqn, [x.wide for x in inputs])))

    def _can_run_as_traced(self, eqn: Equation) -> bool:
        """The real run looks into an equation only if something in there talks to the host."""
        if self.wide or not eqn.outvars:
            return False
        return self.host is None or not self.host.is_needed_in(eqn)

    @property
    def _is_on_host(self) -> bool:
        """Whether the program has left its devices, and with them its mesh."""
        return self.wide and is_float64_on_host()

    def _bind(self, eqn: Equation, operands: Sequence[Array], params: Params) -> list[Array]:
        if self._is_on_host:
            return _bind_unsharded(eqn, operands, params)
        return _bind(eqn, operands, params)

    def _in_real_dtypes(self, eqn: Equation, inputs: list[WideAndReal]) -> list[WideAndReal]:
        return [WideAndReal(None, y) for y in self._bind(eqn, [x.real for x in inputs], eqn.params)]

    def _in_both_precisions(self, eqn: Equation, inputs: list[WideAndReal]) -> list[WideAndReal]:
        wide_results = self._in_float64(eqn, [x.wide for x in inputs])
        real_results = self._bind(eqn, [x.real for x in inputs], eqn.params)
        results = []
        for wide, real in zip(wide_results, real_results, strict=True):
            # What jumps is taken from the real run: comparisons, indices and roundings.
            if eqn.primitive.name in STEPS or not is_float(real):
                wide = widened(real)
            results.append(WideAndReal(wide, real))
        return results

    def _in_float64(self, eqn: Equation, operands: list[Array]) -> list[Array]:
        name = eqn.primitive.name
        if _uses_refs(eqn) and not inner_programs(eqn):
            # A mutable array takes the dtype of what it is made from.
            return self._bind(eqn, operands, eqn.params)
        if not any(map(is_float, operands)) and name not in _MAKING_FLOATS:
            return list(map(widened, self._bind(eqn, operands, eqn.params)))
        if (result := self._by_own_rule(eqn, operands)) is not None:
            return [result]
        if name in _BOUND_TO_DTYPE or inner_programs(eqn):
            return self._in_own_dtype(eqn, operands)
        return self._with_wide_params(eqn, operands)

    def _by_own_rule(self, eqn: Equation, operands: list[Array]) -> Array | None:
        """Return the result of an operation that needs more than wider parameters. None for any other."""
        name = eqn.primitive.name
        params = eqn.params
        if name == "reduce_precision" and (dtype := rounds_to(eqn)) and dtype not in self.deliberate:
            return operands[0]
        if name == "convert_element_type" and params["new_dtype"] in self.deliberate:
            return widened(narrow(jnp.asarray(operands[0], jnp.float32), params["new_dtype"]))
        if name in _SCATTERS:  # Their parameters hold a traced function of the real dtype.
            options = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
            return _SCATTERS[name](*operands, params["dimension_numbers"], **options)
        if name == "conv_general_dilated" and not params.get("out_sharding"):
            return _convolution(operands[0], operands[1], _wide_params(params))
        return None

    def _with_wide_params(self, eqn: Equation, operands: list[Array]) -> list[Array]:
        params = _wide_params(eqn.params)
        try:
            results = self._bind(eqn, operands, params)
        except (TypeError, ValueError, NotImplementedError, AssertionError):  # It has no rule for float64.
            return self._in_own_dtype(eqn, operands)
        if any(is_float(y) and y.dtype != wider(y.dtype) for y in results):
            self._note_fallback(eqn)
        return list(map(widened, results))

    def _in_own_dtype(self, eqn: Equation, operands: list[Array]) -> list[Array]:
        narrowed = []
        for x, atom in zip(operands, eqn.invars, strict=True):
            own = x.astype(type_of(atom).dtype) if is_float(x) else x
            if own.dtype != x.dtype:
                self._note_fallback(eqn)
            narrowed.append(own)
        return list(map(widened, self._bind(eqn, narrowed, eqn.params)))

    def _note_fallback(self, eqn: Equation) -> None:
        if not self.fallback_reason:
            self.fallback_reason = f"JAX's {eqn.primitive.name} ran only in its own dtype"

    # Random draws

    def _replayed_call(self, eqn: Equation) -> draws.RandomCall | None:
        return None if self.host is None else self.host.replayed_call(eqn)

    def _first_draw(
        self, call: draws.RandomCall, inputs: list[WideAndReal], values: Mapping[Var, WideAndReal]
    ) -> list[WideAndReal]:
        """The real run is the one in which the host pairs the draws, for which it needs to know more."""
        real_values = {var: value.real for var, value in values.items()}
        around = draws.surroundings(call, [x.real for x in inputs], real_values, _evaluate_as_traced)
        return self._draw(call, inputs, around)

    def _draw(
        self, call: draws.RandomCall, inputs: list[WideAndReal], around: draws.Surroundings | None = None
    ) -> list[WideAndReal]:
        """Return the call's result, with the host's random numbers in place of its own."""
        assert self.host is not None
        standard = draws.ask_host(self.host.answer, call, [x.lead for x in inputs], around)
        if call.distribution == "permutation":
            return [jax.tree.map(lambda *operands: draws.permuted(call, operands, standard), *inputs)]
        real = standard.astype(call.dtype)
        drawn = self._as_computed(standard if is_float(real) else real, real)
        if call.distribution != "uniform":
            return [drawn]
        # Only `uniform` scales its numbers inside the call.
        standard_var, scaling = draws.uniform_scaling(call)
        values = self._initial_values(call.program, inputs) | {standard_var: drawn}
        for eqn in scaling:
            results = self.equation(eqn, self._read(values, eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))
        return self._read(values, body_of(call.program).outvars)

    # Equations with programs inside. Each is built again, around the interpreted programs.

    def _call(self, eqn: Equation, inputs: list[WideAndReal]) -> list[WideAndReal]:
        return self(inner_programs(eqn)[0], inputs)

    def _cond(self, eqn: Equation, inputs: list[WideAndReal]) -> list[WideAndReal]:
        index, *operands = inputs
        branches = [lambda xs, branch=branch: self(branch, xs) for branch in eqn.params["branches"]]
        return lax.switch(index.lead, branches, operands)

    def _scan(self, eqn: Equation, inputs: list[WideAndReal]) -> list[WideAndReal]:
        fixed, carried = scan_operands(eqn)
        unsliced = fixed + carried

        def step(
            carry: list[WideAndReal], xs: list[WideAndReal]
        ) -> tuple[list[WideAndReal], list[WideAndReal]]:
            results = self(eqn.params["jaxpr"], inputs[:fixed] + carry + xs)
            return results[:carried], results[carried:]

        options = {key: eqn.params[key] for key in ("length", "reverse")}
        carry, ys = lax.scan(step, inputs[fixed:unsliced], inputs[unsliced:], **options)
        return carry + ys

    def _while(self, eqn: Equation, inputs: list[WideAndReal]) -> list[WideAndReal]:
        # The operands are the condition's constants, then the body's, and then the carry.
        body_start = eqn.params["cond_nconsts"]
        carry_start = body_start + eqn.params["body_nconsts"]

        def goes_on(carry: list[WideAndReal]) -> Array:
            return self(eqn.params["cond_jaxpr"], inputs[:body_start] + carry)[0].lead

        def step(carry: list[WideAndReal]) -> list[WideAndReal]:
            stepped = self(eqn.params["body_jaxpr"], inputs[body_start:carry_start] + carry)
            is_running = goes_on(carry)  # Under vmap there is one condition for each member of the batch.
            if not is_running.ndim:
                return stepped
            return jax.tree.map(lambda new, old: jnp.where(is_running.T, new.T, old.T).T, stepped, carry)

        return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), step, inputs[carry_start:])

    def _shard_map(self, eqn: Equation, inputs: list[WideAndReal]) -> list[WideAndReal]:
        if self._is_on_host:
            raise NotImplementedError("a shard_map needs the devices of its mesh, and they have no float64")
        params = eqn.params

        def on_shards(*shards: WideAndReal) -> tuple[WideAndReal, ...]:
            return tuple(self(params["jaxpr"], shards))

        mapped = jax.shard_map(
            on_shards,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )
        return list(mapped(*inputs))

    def _linear_solve(self, eqn: Equation, inputs: list[WideAndReal]) -> list[WideAndReal]:
        # The operands are the constants of its four programs, and then the right-hand side.
        counts = eqn.params["const_lengths"]
        start = counts.matvec + counts.vecmat
        constants = inputs[start : start + counts.solve]
        return self(eqn.params["jaxprs"].solve, constants + inputs[sum(counts) :])


_RULES_WITH_PROGRAMS: dict[str, Callable[[Interpreter, Equation, list[WideAndReal]], list[WideAndReal]]] = {
    **dict.fromkeys(CALLS, Interpreter._call),
    "cond": Interpreter._cond,
    "scan": Interpreter._scan,
    "while": Interpreter._while,
    "shard_map": Interpreter._shard_map,
    "custom_linear_solve": Interpreter._linear_solve,
}
