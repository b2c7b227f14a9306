"""Running JAX code in all the ways that the judge needs.

A `Program` traces the port once, and runs that trace in up to four ways. `measure` takes each only if the
ones before it have left the judgement open.

1. `real`: in the port's own dtypes, as the user would run it.
2. `exact`: in float64. Its distance from torch's float64 run tells whether the formula is the same.
3. `exact` with `perturb_constants`: how far the result moves is what rounded constants may account for.
4. `followed`: in float64, but taking the real run's branches. That gives the rounding error alone.
"""

import dataclasses
import functools
import hashlib
import traceback
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxgrad._bridge.devices import is_sharded, mesh_of, on_host, stays_on_devices
from jaxgrad._bridge.disk import OnDisk, loaded
from jaxgrad._params import PyTree
from jaxgrad.parity._cause.frames import Stack, StackFrame
from jaxgrad.parity._draws.jax_side import RandomCall
from jaxgrad.parity._draws.replay import Replay, agreement
from jaxgrad.parity._float64.compiling import by_content
from jaxgrad.parity._float64.failures import note_if_slip, tolerate
from jaxgrad.parity._float64.host import Host, Shown
from jaxgrad.parity._float64.inputs import Constant, constant, float_constants, unrounded_constants
from jaxgrad.parity._float64.interpreter import Interpreter, WideAndReal, widened, wider
from jaxgrad.parity._float64.jax_settings import (
    for_float64,
    has_chosen_precision,
    host_device,
    in_float64_mode,
    in_true_float32,
    is_float64_on_host,
)
from jaxgrad.parity._float64.jaxprs import dtype_use, float32_products, has_jumps, traced
from jaxgrad.parity._float64.stepwise import Stepwise, Stored
from jaxgrad.parity._float64.unrolled import Unrolled
from jaxgrad.parity._jax_internals import QUICK_TO_COMPILE, AnyJaxpr
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._judge.measured import Measured, Products, Scalars, with_scalars
from jaxgrad.parity._judge.numbers import bits, distance, is_float, is_half, wide
from jaxgrad.parity._judge.rules import is_settled_without_noise, judge
from jaxgrad.parity._judge.tolerances import Measuring
from jaxgrad.parity._memory import Sizes, trim_heap

K = TypeVar("K", bound=Hashable)

UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def _users_line(error: Exception) -> Location | None:
    frames = [
        StackFrame(x.filename, x.lineno or 0, x.name) for x in traceback.extract_tb(error.__traceback__)
    ]
    location = Stack.of(reversed(frames)).location(type(error).__name__)
    return location and dataclasses.replace(location, side="JAX")


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if is_sharded(x) else None)


def _on_host(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x if stays_on_devices(x) else np.asarray(x), tree)


def _real_argument(x: Stored, traced_dtype: np.dtype) -> Stored:
    x = for_float64(x)
    if stays_on_devices(x) or isinstance(x, OnDisk):
        return x
    return np.asarray(x, traced_dtype)


class Program:
    """A JAX function of arrays, traced once for arguments like `example`. Use it inside `real_precision`.

    Its products have all of float32's digits, unless it or the user has chosen a precision.

    Args:
        fn: The function.
        *example: Its arguments.
        widen: Turns a float argument into float64. By default XLA does, which needs no copy.
        shown: Picks the variables inside it whose values `host.take_scalars` returns.
        is_traceable: False if `fn` is known not to be, which saves calling it to find out.
        may_use_disk: The caller takes float64 results that are `OnDisk`, as a large program's then are.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        *example: PyTree,
        widen: Callable[[np.ndarray], np.ndarray] | None = None,
        shown: Shown | None = None,
        is_traceable: bool = True,
        may_use_disk: bool = False,
    ) -> None:
        self._sets_precision = not has_chosen_precision()
        self.fn = in_true_float32(fn) if self._sets_precision else fn
        self.widen = widen
        self.fallback_reason = ""
        self._shapes = jax.tree.map(_shape_of, example)
        self._sizes = Sizes.of(jax.tree.leaves(self._shapes))
        self._may_use_disk = may_use_disk
        self._stepwise: dict[tuple[bool, bool], Stepwise] = {}
        self.jaxpr: AnyJaxpr = None
        self.stopped_at: Location | None = None
        """The user's line at which tracing has failed."""
        self._outputs: Any  # The tree structure of the results.
        may_be_real = False
        if is_traceable:
            try:
                self.jaxpr, outputs = traced(self.fn, *example)
            except Exception as error:
                note_if_slip(error)
                self.stopped_at = _users_line(error)
                may_be_real = not isinstance(error, UNTRACEABLE)
        # Python and NumPy have their own errors for a tracer, as when a step formats its loss. An error
        # that has nothing to do with tracing is raised again by a plain call.
        if may_be_real:
            self.fn(*jax.tree.map(jnp.asarray, example))
        if self.jaxpr is None:
            self.fallback_reason = "the port cannot be traced, so its casts stay in"
            floats = [x.dtype for x in jax.tree.leaves(example) if is_float(x)]
            self.coarsest = min([np.dtype(float), *floats], key=bits).name
            return
        self._outputs = jax.tree.structure(outputs)
        self.use = dtype_use(self.jaxpr)
        self.coarsest = self.use.coarsest()
        self.host = Host(self.jaxpr, shown)
        if self.host.is_needed:
            host_device()  # Without it, the callbacks would fail deep inside XLA.
        self._plain = jax.jit(jaxpr_as_fun(self.jaxpr))
        self._real = by_content(self._with_host if self.host.is_needed else jaxpr_as_fun(self.jaxpr))
        self._wide = by_content(self._interpret, QUICK_TO_COMPILE)

    def _with_host(self, *leaves: jax.Array) -> list[jax.Array]:
        interpreter = Interpreter({}, frozenset(), wide=False, follow=True, host=self.host)
        return [x.real for x in interpreter(self.jaxpr, [WideAndReal(None, x) for x in leaves])]

    @property
    def random_calls(self) -> list[RandomCall] | None:
        """The places at which it draws, or None if it cannot be traced."""
        return None if self.jaxpr is None else self.host.random_calls

    def play(self, replay: Replay) -> None:
        """Give all later runs these draws."""
        if self.jaxpr is not None:
            self.host.replay = replay

    def takes(self, arguments: tuple[PyTree, ...]) -> bool:
        """Return whether the trace serves these arguments too."""

        def types(tree: PyTree) -> tuple[object, ...]:
            return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]

        return types(arguments) == types(self._shapes)

    def unflatten(self, leaves: Sequence[object]) -> PyTree:
        """Return the leaves, nested as the function's outputs are."""
        return self._outputs.unflatten(leaves)

    def real(self, *arguments: PyTree) -> PyTree:
        """Return the results in the port's own dtypes."""
        if self.jaxpr is None:
            return _on_host(self.fn(*jax.tree.map(jnp.asarray, arguments)))
        if self._may_use_disk:
            trim_heap()
        outputs = _on_host(self._real(*jax.tree.leaves(arguments)))
        jax.effects_barrier()
        return self._outputs.unflatten(outputs)

    def _traced_in_float64(self) -> AnyJaxpr | None:
        shapes = jax.tree.map(lambda x: x.update(dtype=wider(x.dtype)) if is_float(x) else x, self._shapes)
        with in_float64_mode():
            try:
                with mesh_of(shapes), warnings.catch_warnings(action="ignore"):
                    jaxpr, _ = traced(self.fn, *shapes)
            except Exception as error:  # Code that insists on its dtype can raise anything.
                note_if_slip(error)
                return None
        return jaxpr

    @functools.cached_property
    def constants(self) -> dict[int, Constant]:
        """The float constants in float64, by the `id` of their literals or variables."""
        may_lack_digits = any(
            bits(x.dtype) < 32 or constant(x).perturbed is not None for _, x in float_constants(self.jaxpr)
        )
        return unrounded_constants(self.jaxpr, self._traced_in_float64() if may_lack_digits else None)

    @functools.cached_property
    def _passed_in(self) -> dict[int, Constant]:
        """Only a constant that is large, or may be perturbed, is an argument. XLA folds the rest."""
        return {
            key: known
            for key, known in self.constants.items()
            if known.perturbed is not None or known.value.ndim
        }

    def _interpret(self, passed_in: list[jax.Array], arguments: list[WideAndReal]) -> tuple[PyTree, PyTree]:
        constants: dict[int, np.ndarray | jax.Array] = {
            key: known.value for key, known in self.constants.items()
        }
        constants.update(zip(self._passed_in, passed_in, strict=True))
        follow = any(x.real is not None for x in arguments)
        interpreter = Interpreter(constants, self.use.deliberate(), follow=follow, host=self.host)
        results = interpreter(self.jaxpr, [x._replace(wide=widened(x.wide)) for x in arguments])
        self.fallback_reason = interpreter.fallback_reason
        return self._by_precision(results)

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """A digest that is equal for two programs that compute the same, or None without a trace."""
        if self.jaxpr is None:
            return None
        # Without x64, JAX has narrowed the integers that it was traced with.
        given = zip(jax.tree.leaves(self._shapes), self.jaxpr.in_avals, strict=True)
        text = self._plain.lower(*(x.update(dtype=aval.dtype) for x, aval in given)).as_text()
        return hashlib.sha256(text.encode()).hexdigest()

    @functools.cached_property
    def has_rounded_constants(self) -> bool:
        """Whether there is anything for `perturb_constants` to do."""
        return self.jaxpr is not None and any(
            known.perturbed is not None for known in self.constants.values()
        )

    @functools.cached_property
    def scalars(self) -> Scalars:
        scalars = Scalars()
        if self.jaxpr is None:
            return scalars
        for _, x in float_constants(self.jaxpr):
            if x.size == 1 and is_half(x.dtype):
                scalars.add_rounded(x)
            elif x.size == 1:
                scalars.kept.add(abs(x.item()))
        return scalars

    def _wide_argument(self, x: Stored, traced_dtype: np.dtype) -> Stored:
        x = for_float64(x)
        if stays_on_devices(x):
            return x
        if not is_float(x):  # Without x64, JAX has narrowed the integers that it was traced with.
            return np.asarray(x, traced_dtype)
        if isinstance(x, OnDisk):
            return x
        return np.asarray(x) if self.widen is None else self.widen(np.asarray(x))

    def pairs(self, arguments: PyTree, precise: PyTree = None, follow: bool = False) -> list[WideAndReal]:
        """Return the leaves of `arguments` as the interpreter takes them.

        `precise` is like `arguments`, with more digits of some. `follow` adds those in the real dtypes.
        """
        leaves = jax.tree.leaves(arguments)
        precise_leaves = jax.tree.leaves(precise) or leaves
        prepared = []
        for x, precise_x, aval in zip(leaves, precise_leaves, self.jaxpr.in_avals, strict=True):
            real = _real_argument(x, aval.dtype) if follow else None
            prepared.append(WideAndReal(self._wide_argument(precise_x, aval.dtype), real))
        return prepared

    @functools.cached_property
    def unrolled(self) -> Unrolled:
        return Unrolled(self.jaxpr, self.host)

    def stepwise(self, *, follow: bool = False, perturb_constants: bool = False) -> Stepwise:
        if (follow, perturb_constants) not in self._stepwise:
            constants = {key: known.chosen(perturb_constants) for key, known in self.constants.items()}
            interpreter = Interpreter(constants, self.use.deliberate(), follow=follow, host=self.host)
            self._stepwise[follow, perturb_constants] = Stepwise(
                self.unrolled, interpreter, self._sizes.working_room
            )
        return self._stepwise[follow, perturb_constants]

    def _run_wide(self, pairs: list[WideAndReal], perturb_constants: bool = False) -> tuple[PyTree, PyTree]:
        with in_float64_mode():
            if not self._is_large:
                constants = [known.chosen(perturb_constants) for known in self._passed_in.values()]
                return _on_host(self._wide(constants, jax.tree.map(loaded, pairs)))
            stepwise = self.stepwise(
                follow=any(x.real is not None for x in pairs), perturb_constants=perturb_constants
            )
            trim_heap()
            results = stepwise.results(pairs)
            trim_heap()
            self.fallback_reason = self.fallback_reason or stepwise.interpreter.fallback_reason
            return self._by_precision(results)

    @property
    def _is_large(self) -> bool:
        """Whether to run it stepwise. A mutable array cannot pass from one segment to the next."""
        return (
            self._may_use_disk
            and self._sizes.total >= 4 * Measuring.STEPWISE_SIZE
            and not self.unrolled.has_refs
        )

    def _by_precision(self, results: list[WideAndReal]) -> tuple[PyTree, PyTree]:
        return self.unflatten([x.wide for x in results]), self.unflatten([x.real for x in results])

    def exact(
        self, arguments: tuple[PyTree, ...], precise: PyTree = None, perturb_constants: bool = False
    ) -> PyTree:
        """Return the results in float64. A port that cannot be traced is only given float64 inputs."""
        if self.jaxpr is not None:
            return self._run_wide(self.pairs(arguments, precise), perturb_constants)[0]
        with in_float64_mode():
            widen = self.widen or wide
            arguments = jax.tree.map(for_float64, precise or arguments)
            return self.real(*jax.tree.map(lambda x: widen(x) if is_float(x) else x, arguments))

    def followed(self, arguments: PyTree, precise: PyTree = None) -> tuple[PyTree, PyTree]:
        """Return the results of a float64 run that takes the real run's branches, and the real ones."""
        return self._run_wide(self.pairs(arguments, precise, follow=True))

    @functools.cached_property
    def _products(self) -> tuple[Products, ...]:
        """It has "float32" if the check's own setting has made a difference."""
        if not self._sets_precision or jax.default_backend() == "cpu":
            return ()
        return ("float32",) if self.jaxpr is None or any(float32_products(self.jaxpr)) else ()

    def _measured(self, value: np.ndarray, **evidence: Any) -> Measured:
        is_traced = self.jaxpr is not None
        return Measured(
            value, coarsest=self.coarsest, is_traced=is_traced, products=self._products, **evidence
        )

    def measured(
        self, real: Mapping[K, np.ndarray], exact: Mapping[K, np.ndarray], perturbed: Mapping[K, np.ndarray]
    ) -> dict[K, Measured]:
        """Join the real, the float64 and the perturbed results into the records that the judge takes."""
        results = {}
        for key, value in real.items():
            in_float64 = exact.get(key)
            if in_float64 is None or in_float64.shape != value.shape:
                reason = "the port's float64 run gives results of another shape"
                results[key] = self._measured(value, fallback_reason=reason)
                continue
            constant_error = (
                distance(in_float64, perturbed[key]) if key in perturbed and is_float(value) else None
            )
            in_float64 = wide(in_float64) if is_float(in_float64) else in_float64
            results[key] = self._measured(
                value, exact=in_float64, constant_error=constant_error, fallback_reason=self.fallback_reason
            )
        return with_scalars(results, self.scalars, self.coarsest, to_all=True)

    def without_float64(self, real: Mapping[K, np.ndarray], error: Exception) -> dict[K, Measured]:
        """The port ran a moment ago, so it is the float64 run that failed."""
        tolerate(error)
        reason = "the port does not run in float64"
        return {key: self._measured(x, fallback_reason=reason) for key, x in real.items()}

    def measure(
        self,
        arguments: tuple[PyTree, ...],
        reference: Mapping[K, Measured],
        results: Callable[[PyTree], Mapping[K, np.ndarray]],
        *,
        real_only: bool = False,
        is_kept: bool = False,
        replay: Replay | None = None,
        refine: Callable[[], object] = lambda: None,
    ) -> dict[K, Measured]:
        """Run the function, and return its results with as much evidence as the judge needs.

        Args:
            arguments: The function's.
            reference: torch's results.
            results: Names the function's outputs, as `reference` names torch's.
            real_only: Leave out all float64 runs.
            is_kept: The results will be judged against something else too, so they get all their evidence.
            replay: torch's random draws.
            refine: Adds torch's noise to `reference`. It is called only if that could change a judgement.
        """

        def gathered(outputs: PyTree) -> Mapping[K, np.ndarray]:
            return {key: on_host(x) for key, x in results(outputs).items()}

        replay = replay or Replay()
        self.play(replay)
        real = replay.settle(lambda: gathered(self.real(*arguments)), functools.partial(agreement, reference))
        if real_only:
            return {key: self._measured(x, fallback_reason="it was not asked for") for key, x in real.items()}

        def falling_back(error: Exception) -> dict[K, Measured]:
            refine()
            return self.without_float64(real, error)

        try:
            exact = gathered(self.exact(arguments))
        except Exception as error:
            return falling_back(error)
        jax_results = self.measured(real, exact, {})
        if not is_kept and _are_settled(reference, jax_results):
            return jax_results

        perturbed: Mapping[K, np.ndarray] = {}
        if self.has_rounded_constants:
            try:
                perturbed = gathered(self.exact(arguments, perturb_constants=True))
            except Exception as error:
                return falling_back(error)
        refine()
        jax_results = self.measured(real, exact, perturbed)
        if self.jaxpr is None:
            return jax_results
        return self.without_jumps(
            reference, jax_results, lambda: tuple(map(gathered, self.followed(arguments)))
        )

    def without_jumps(
        self,
        reference: Mapping[K, Measured],
        jax_results: dict[K, Measured],
        followed: Callable[[], Sequence[Mapping[K, np.ndarray]]],
    ) -> dict[K, Measured]:
        """Where the port seems imprecise, measure its rounding again, without the branches that it flipped.

        `followed()` gives the results of `Program.followed`.
        """
        suspects = [
            key for key in jax_results if key in reference and _is_imprecise(reference[key], jax_results[key])
        ]
        if not suspects:
            return jax_results
        exact, real = followed()
        for key in suspects:
            first = jax_results[key]
            assert first.exact is not None  # Precision is asked only of a result that has one.
            # An overflow is no rounding, whichever branch led to it.
            overflowed = np.isinf(distance(first.value, first.exact))
            error = np.where(overflowed, np.inf, distance(real[key], exact[key]))
            jax_results[key] = dataclasses.replace(first, error=error)
            if is_float64_on_host() and not _is_imprecise(reference[key], jax_results[key]):
                jax_results[key] = self._on_its_device(jax_results[key], real[key])
        return jax_results

    def _on_its_device(self, result: Measured, on_the_host: np.ndarray) -> Measured:
        """`result` has the error of a real run on the host. Add how far the device's result is from that one.

        A lower precision explains such a distance. Otherwise the device may just have taken another branch.
        """
        assert result.error is not None
        error = result.error + distance(result.value, on_the_host)
        may_have_jumped = has_jumps(self.jaxpr) and all(float32_products(self.jaxpr))
        return dataclasses.replace(result, error=error, may_have_jumped=may_have_jumped)


def _are_settled(reference: Mapping[K, Measured], jax_results: Mapping[K, Measured]) -> bool:
    shared = [key for key in jax_results if key in reference]
    return all(is_settled_without_noise(reference[key], jax_results[key]) for key in shared)


def _is_imprecise(reference: Measured, port: Measured) -> bool:
    if not is_float(port.value):
        return False
    judgement = judge(reference, port)
    return judgement.status == "fault" and judgement.question == "precision"
