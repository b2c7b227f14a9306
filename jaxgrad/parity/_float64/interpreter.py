"""Evaluating a traced JAX program with all its arithmetic in float64."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal
from jax.sharding import AbstractMesh, NamedSharding

from jaxgrad._numerics import narrow
from jaxgrad.parity._draws import jax_side as draws
from jaxgrad.parity._float64.host import Host
from jaxgrad.parity._float64.jax_settings import is_float64_on_host
from jaxgrad.parity._float64.jaxprs import (
    STEPS,
    AnyJaxpr,
    Equation,
    body_and_constants,
    inner_programs,
    reads_only_high_bits,
    rounds_to,
    scan_operands,
)
from jaxgrad.parity._judge.numbers import is_float, is_float_dtype

# The float64 program runs only a few times. The real one is compiled as the user's is.
QUICK_TO_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK_TO_COMPILE["xla_cpu_use_fusion_emitters"] = False

CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "core_call",
    "eval_jaxpr",
    "remat2",
    "checkpoint",
    "remat",
    "custom_jvp_call",
    "custom_vjp_call",
)
_SCATTERS: dict[str, Callable[..., Array]] = {
    "scatter-add": lax.scatter_add,
    "scatter-sub": lax.scatter_sub,
    "scatter-mul": lax.scatter_mul,
    "scatter-min": lax.scatter_min,
    "scatter-max": lax.scatter_max,
}
_BOUND_TO_DTYPE = ("bitcast_convert_type", "nextafter", "ffi_call", "pure_callback", "io_callback")
_PLACING = ("sharding_constraint", "reshard", "device_put")


class Pair(NamedTuple):
    """One variable, in float64 and in its real dtype. A side that is not computed is None."""

    wide: Any
    real: Any = None

    @property
    def lead(self) -> Any:
        return self.real if self.wide is None else self.wide


def wider(dtype: np.dtype) -> np.dtype:
    return np.dtype(complex if dtype.kind == "c" else float)


def widened(x: Any) -> Any:
    return x.astype(wider(x.dtype)) if is_float(x) else x


def _truncated(x: Any, dtype: np.dtype) -> Array:
    """Round `x` to `dtype` towards zero, which changes none of the bits that stay."""
    nearest = jnp.asarray(x).astype(dtype)
    is_larger = jnp.abs(lax.optimization_barrier(nearest).astype(x.dtype)) > jnp.abs(x)
    return jnp.where(is_larger, jnp.nextafter(nearest, jnp.zeros_like(nearest)), nearest)


def is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def _bind(eqn: Equation, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _bind_unsharded(eqn: Equation, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Take the operation on whole arrays, on the one device that they are on."""
    if eqn.primitive.name in _PLACING:
        return list(operands)
    params = {key: None if isinstance(x, NamedSharding) else x for key, x in params.items()}
    with eqn.ctx.manager, jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _evaluate(eqns: Sequence[Equation], given: draws.Values) -> draws.Values:
    values = dict(given)
    for eqn in eqns:
        operands = [draws.read(values, atom) for atom in eqn.invars]
        values.update(zip(eqn.outvars, _bind(eqn, operands, eqn.params), strict=True))
    return values


def _wide_params(params: dict[str, Any]) -> dict[str, Any]:
    changed = dict(params)
    for key, value in params.items():
        if isinstance(value, np.dtype) and is_float_dtype(value):
            changed[key] = wider(value)
    if "precision" in params:  # It may ask for bfloat16 or TF32.
        changed["precision"] = None
    return changed


def _convolution(x: Array, kernel: Array, params: dict[str, Any]) -> Array:
    """Take it in the one form for which XLA's CPU has a library in float64, and is 100 times faster.

    That form has two spatial axes, and an input that is padded and dilated already.
    """
    numbers = params["dimension_numbers"]
    padding = [(0, 0, 0)] * x.ndim
    for axis, ends, dilation in zip(
        numbers.lhs_spec[2:], params["padding"], params["lhs_dilation"], strict=True
    ):
        padding[axis] = (*ends, dilation - 1)
    # Without the barrier, XLA would move the padding back into the convolution.
    x = lax.optimization_barrier(lax.pad(x, jnp.zeros((), x.dtype), padding))
    added = tuple(range(x.ndim, 4))
    rank = len(params["padding"]) + len(added)
    plain = {key: (*params[key], *[1] * len(added)) for key in ("window_strides", "rhs_dilation")}
    plain |= {"padding": ((0, 0),) * rank, "lhs_dilation": (1,) * rank}
    plain["dimension_numbers"] = lax.ConvDimensionNumbers(*((*axes, *added) for axes in numbers))
    y = lax.conv_general_dilated_p.bind(
        lax.expand_dims(x, added), lax.expand_dims(kernel, added), **params | plain
    )
    return lax.squeeze(y, added)


@dataclasses.dataclass
class Interpreter:
    """It computes the sides that its arguments have. For `wide`, call it with x64 enabled.

    Attributes:
        constants: The float64 value of each constant, by the `id` of its literal or variable.
        deliberate: The dtypes that a cast really rounds to.
        wide: Compute in float64.
        follow: Compute in the real dtypes. Float64 then takes every branch that those take.
        host: Gives the random draws their values, and is shown the variables that it asks for.
        fallback_reason: Why some operation has no float64, or empty.
    """

    constants: Mapping[int, Any]
    deliberate: frozenset[np.dtype]
    wide: bool = True
    follow: bool = False
    host: Host | None = None
    fallback_reason: str = ""

    def __call__(self, jaxpr: AnyJaxpr, arguments: Sequence[Pair]) -> list[Pair]:
        body, consts = body_and_constants(jaxpr)
        values = {var: self.constant(var, x) for var, x in zip(body.constvars, consts, strict=True)}
        values.update(zip(body.invars, arguments, strict=True))

        read = functools.partial(self._read, values)
        for eqn in body.eqns:
            inputs = list(map(read, eqn.invars))
            if not self.wide and self.host is not None and (site := self.host.site_of(eqn)):
                # The real run is the one in which the draws are paired, for which the host needs to know
                # more.
                real = {var: pair.real for var, pair in values.items()}
                seen = draws.surroundings(site, [x.real for x in inputs], real, _evaluate)
                results = self._draw(self.host, site, inputs, seen)
            else:
                results = self.equation(eqn, inputs, reads_only_high_bits(eqn, body))
            values.update(zip(eqn.outvars, results, strict=True))
        if self.host is not None and (shown := [var for var in values if var in self.host.shown]):
            self.host.show({var: values[var].lead for var in shown})
        return list(map(read, body.outvars))

    @property
    def _is_on_host(self) -> bool:
        """Whether the program has left its devices, and with them its mesh."""
        return self.wide and is_float64_on_host()

    def _bind(self, eqn: Equation, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        bind = _bind_unsharded if self._is_on_host else _bind
        return bind(eqn, operands, params)

    def _read(self, values: Mapping[Any, Pair], atom: Any) -> Pair:
        return self.constant(atom, atom.val) if isinstance(atom, Literal) else values[atom]

    def constant(self, atom: Any, value: Any) -> Pair:
        if not isinstance(value, Array):  # A Python number would take x64's default dtype.
            value = np.array(value, atom.aval.dtype)
        return self._pair(self.constants.get(id(atom), value), value)

    def _pair(self, wide: Any, real: Any) -> Pair:
        return Pair(wide if self.wide else None, real if self.follow else None)

    def equation(self, eqn: Equation, inputs: list[Pair], truncates: bool = False) -> list[Pair]:
        """`truncates` says that it `reads_only_high_bits`."""
        if self.wide and truncates:
            inputs = [Pair(_truncated(inputs[0].wide, eqn.invars[0].aval.dtype), inputs[0].real)]
        name = eqn.primitive.name
        params = eqn.params
        if self.host is not None and (site := self.host.site_of(eqn)):
            return self._draw(self.host, site, inputs)
        if not self.wide and eqn.outvars and not (self.host and self.host.is_needed_in(eqn)):
            return [Pair(None, x) for x in self._bind(eqn, [x.real for x in inputs], params)]
        if name in CALLS:
            return self(inner_programs(eqn)[0], inputs)
        if name == "scan":
            return self._scan(eqn, inputs)
        if name == "while":
            return self._while(params, inputs)
        if name == "cond":
            branches = [lambda xs, branch=branch: self(branch, xs) for branch in params["branches"]]
            return lax.switch(inputs[0].lead, branches, inputs[1:])
        if name == "shard_map":
            return self._shard_map(params, inputs)
        if name == "custom_linear_solve":
            counts = params["const_lengths"]
            start = counts.matvec + counts.vecmat
            return self(params["jaxprs"].solve, inputs[start : start + counts.solve] + inputs[sum(counts) :])
        if not eqn.outvars and not any(is_ref(var) for var in eqn.invars):  # Printing and the like.
            return []
        if not self.wide:
            return [Pair(None, x) for x in self._bind(eqn, [x.real for x in inputs], params)]
        results = self._operation(eqn, [x.wide for x in inputs])
        if not self.follow:
            return list(map(Pair, results))
        real = self._bind(eqn, [x.real for x in inputs], params)
        # What jumps is taken from the real run: comparisons, indices and roundings.
        pairs = []
        for in_float64, in_real_dtype in zip(results, real, strict=True):
            if name in STEPS or not is_float(in_real_dtype):
                in_float64 = widened(in_real_dtype)
            pairs.append(Pair(in_float64, in_real_dtype))
        return pairs

    def _draw(
        self, host: Host, site: draws.Site, inputs: list[Pair], seen: dict[str, Any] | None = None
    ) -> list[Pair]:
        standard = draws.asked(host.answer, site, [x.lead for x in inputs], seen)
        if site.distribution == "permutation":
            return [jax.tree.map(lambda *operands: draws.permuted(site, operands, standard), *inputs)]
        real = standard.astype(site.eqn.outvars[0].aval.dtype)
        drawn = self._pair(standard if is_float(real) else real, real)
        if site.distribution != "uniform":
            return [drawn]
        variable, scaling = draws.standard_uniform(site)
        body, consts = body_and_constants(inner_programs(site.eqn)[0])
        values = {var: self.constant(var, x) for var, x in zip(body.constvars, consts, strict=True)}
        values |= dict(zip(body.invars, inputs, strict=True)) | {variable: drawn}
        for eqn in scaling:
            operands = [self._read(values, atom) for atom in eqn.invars]
            values.update(zip(eqn.outvars, self.equation(eqn, operands), strict=True))
        return [values[body.outvars[0]]]

    def _operation(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        params = eqn.params
        if any(map(is_ref, (*eqn.invars, *eqn.outvars))) and not inner_programs(eqn):
            return self._bind(
                eqn, operands, params
            )  # A mutable array takes the dtype of what it is made from.
        if not any(map(is_float, operands)) and name not in ("iota", "convert_element_type"):
            return list(map(widened, self._bind(eqn, operands, params)))
        if name == "reduce_precision" and (dtype := rounds_to(eqn)) and dtype not in self.deliberate:
            return operands
        if name == "convert_element_type" and params["new_dtype"] in self.deliberate:
            return [widened(narrow(jnp.asarray(operands[0], jnp.float32), params["new_dtype"]))]
        if name in _SCATTERS:  # Their parameters hold a traced function of the real dtype.
            options = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
            return [_SCATTERS[name](*operands, params["dimension_numbers"], **options)]
        if name in _BOUND_TO_DTYPE or inner_programs(eqn):
            return self._in_own_dtype(eqn, operands)
        if name == "conv_general_dilated" and not params.get("out_sharding"):
            return [_convolution(operands[0], operands[1], _wide_params(params))]
        try:
            results = self._bind(eqn, operands, _wide_params(params))
        except (TypeError, ValueError, NotImplementedError, AssertionError):  # It has no rule for float64.
            return self._in_own_dtype(eqn, operands)
        if any(is_float(y) and y.dtype != wider(y.dtype) for y in results):
            self.fallback_reason = self.fallback_reason or f"JAX's {name} ran only in its own dtype"
        return list(map(widened, results))

    def _in_own_dtype(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        narrowed = [
            x.astype(var.aval.dtype) if is_float(x) else x
            for x, var in zip(operands, eqn.invars, strict=True)
        ]
        if any(x.dtype != y.dtype for x, y in zip(operands, narrowed, strict=True)):
            self.fallback_reason = (
                self.fallback_reason or f"JAX's {eqn.primitive.name} ran only in its own dtype"
            )
        return list(map(widened, self._bind(eqn, narrowed, eqn.params)))

    def _scan(self, eqn: Equation, inputs: list[Pair]) -> list[Pair]:
        fixed, carried = scan_operands(eqn)
        unsliced = fixed + carried

        def step(carry: list[Pair], xs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
            results = self(eqn.params["jaxpr"], inputs[:fixed] + carry + xs)
            return results[:carried], results[carried:]

        options = {key: eqn.params[key] for key in ("length", "reverse")}
        carry, ys = lax.scan(step, inputs[fixed:unsliced], inputs[unsliced:], **options)
        return carry + ys

    def _shard_map(self, params: dict[str, Any], inputs: list[Pair]) -> list[Pair]:
        if self._is_on_host:
            raise NotImplementedError("a shard_map needs the devices of its mesh, and they have no float64")

        def on_shards(*shards: Pair) -> tuple[Pair, ...]:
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

    def _while(self, params: dict[str, Any], inputs: list[Pair]) -> list[Pair]:
        first = params["cond_nconsts"]
        second = params["cond_nconsts"] + params["body_nconsts"]

        def goes_on(carry: list[Pair]) -> Array:
            return self(params["cond_jaxpr"], inputs[:first] + carry)[0].lead

        def step(carry: list[Pair]) -> list[Pair]:
            stepped = self(params["body_jaxpr"], inputs[first:second] + carry)
            still = goes_on(carry)  # Under vmap there is one condition for each member of the batch.
            if not still.ndim:
                return stepped
            return jax.tree.map(lambda new, old: jnp.where(still, new.T, old.T).T, stepped, carry)

        return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), step, inputs[second:])
