"""Finding the draws in a traced JAX program, and asking the host for their values.

The functions of `jax.random` are jitted, so each call is one equation, with a name that tells its
distribution. The interpreter runs a callback in its place, and the host answers with one of torch's draws.

To choose that draw, the host is also told the call's surroundings. In

    keep = jax.random.uniform(key, x.shape) < 0.9
    y = jnp.where(keep, x / 0.9, 0)

those are the range from 0 to 1, the threshold 0.9, and the operand `x / 0.9`. The program computes the
operand only after the draw, so the equations that make it are run once more, ahead of their time.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback
from jax.extend.core import Jaxpr, Literal, Var

from jaxgrad._bridge.devices import is_key
from jaxgrad.parity import _jax_internals as internals
from jaxgrad.parity._cause.frames import Stack, StackFrame, current_frames, frames_of, is_users
from jaxgrad.parity._draws.draw import integer_cuts
from jaxgrad.parity._float64.jaxprs import Visit, equations_inside, needed_for, reads, variables, walk
from jaxgrad.parity._jax_internals import AnyJaxpr, Atom, Equation, body_of, inner_programs, type_of
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._judge.numbers import is_float

_COMPARISONS = ("lt", "le", "gt", "ge")
_THRESHOLDING = [("uniform", name) for name in _COMPARISONS]
# The float operands of these are their parameters.
_WITH_SHAPE_PARAMETERS = ("poisson", "gamma", "loggamma", "beta", "dirichlet")
# These change no element's rank among the others.
_KEEPING_RANKS = ("convert_element_type", "transpose", "reshape", "stop_gradient")
# These shift, scale or repeat a draw, if their other operands are single numbers.
_LINEAR = ("add", "sub", "mul", "div", "neg", "broadcast_in_dim", *_KEEPING_RANKS)
_PARTS = ("slice", "dynamic_slice", "split")
# The last two are functions that JAX wraps in a call.
_CLIPS = ("max", "min", "clamp", "abs", "clip", "relu")
_GUARD = 1e-4  # A bound this near to 0 or 1 only keeps the logarithm of a uniform number finite.
_GUMBEL_GUARD = 1e-8  # So little leaves Gumbel noise large enough to make any likely category win.
REPEATED = "jaxgrad_repeats_the_port"
"""The named scope in which a check calls the port once more, so that it draws with the same keys again."""

Values = dict[Var, Array]
"""The arrays of a program's variables."""
Evaluate = Callable[[Sequence[Equation], Values], Values]
"""Runs equations in their real dtypes, and returns the variables with the new ones added."""


class LaterValue(NamedTuple):
    """A value that the program may compute only after a draw, and the equations that are still missing."""

    atom: Atom
    eqns: list[Equation]


@dataclasses.dataclass(eq=False)
class RandomCall:
    """One place in a program that draws.

    Attributes:
        distribution: Empty if torch's values cannot be put in its place.
        function: The function of `jax.random` that the user has called.
        callers: The user's frames, which are equal for the same draw in each layer.
        is_repeat: `remat` or the check makes this draw a second time.
        is_attention: It is in Flax's attention.
        threshold: What a uniform draw is compared with, if that is known to be one thing.
        is_floored: It is not compared with `threshold`, but added to it and rounded down.
        operand: The first tensor of its size that it meets, or the probabilities of `choice`.
        comparisons: How many comparisons read it.
        readers: How many equations read it.
        cuts: Where integers are compared with a written number, as in `Draw`.
        picks_category: It is or becomes Gumbel noise, and its largest sum with the operand is picked.
        picks_branch: It chooses among more than two branches.
        is_clipped: It goes through `clip`, `abs` or the like before it meets the data.
        is_sign_read: It is normal, and is compared with 0.
    """

    eqn: Equation
    distribution: str
    function: str
    location: Location | None
    callers: tuple[StackFrame, ...]
    is_repeat: bool
    is_attention: bool
    threshold: LaterValue | None = None
    is_floored: bool = False
    operand: LaterValue | None = None
    comparisons: int = 0
    readers: int = 0
    cuts: frozenset[int] = frozenset()
    picks_category: bool = False
    picks_branch: bool = False
    is_clipped: bool = False
    is_sign_read: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return type_of(self.eqn.outvars[0]).shape

    @property
    def dtype(self) -> np.dtype:
        return type_of(self.eqn.outvars[0]).dtype

    @property
    def program(self) -> AnyJaxpr:
        """The function of `jax.random` that it calls."""
        return inner_programs(self.eqn)[0]

    @property
    def spacing(self) -> float:
        """How far apart the uniform numbers are that it is made of, or 0 if that is too little to matter."""
        dtype = self.dtype
        if self.distribution == "bernoulli":
            probability, has_more_digits = internals.bernoulli_probability(body_of(self.program))
            if has_more_digits:
                return 0.0
            dtype = type_of(probability).dtype
        elif self.distribution != "uniform":
            return 0.0
        return float(jnp.finfo(dtype).eps) if dtype.itemsize < 4 else 0.0


class Surroundings(NamedTuple):
    """What the real run has computed around a draw. The arrays are JAX's there, and NumPy's on the host.

    Attributes:
        parameters: Those of the distribution, under the names that `Draw.parameters` has.
        limits: The two ends of a uniform draw's range.
        threshold: What a uniform draw is compared with.
        operand: The first tensor of its size that the draw meets.
    """

    parameters: dict[str, Any]
    limits: tuple[Any, Any] | None = None
    threshold: Any = None
    operand: Any = None


Answer = Callable[[RandomCall, np.ndarray, Surroundings], np.ndarray]
"""Gives the values that a call draws with a key."""


# Finding the calls


def _draws(eqn: Equation) -> bool:
    return any(x.primitive.name in internals.RANDOM_SOURCES for x in (eqn, *equations_inside(eqn)))


def _is_users_stop(eqn: Equation) -> bool:
    if eqn.primitive.name != "stop_gradient":
        return False
    called = Stack.of(frames_of(eqn)).called
    return bool(called) and called[0].function == "stop_gradient"


def _used_draws(body: Jaxpr) -> list[Equation]:
    """Return the draws that reach a result, or a `stop_gradient` of the user's.

    `jax.grad` drops the loss itself, so a term of it whose gradient is stopped would look unused.
    """
    stopped = [eqn.outvars[0] for eqn in body.eqns if _is_users_stop(eqn)]
    return list(filter(_draws, needed_for([*body.outvars, *stopped], body.eqns)))


def _is_one_draw(eqn: Equation) -> bool:
    """Return whether an equation that draws is the draw itself, and not a call or a loop around some."""
    return internals.jitted_name(eqn) in internals.DISTRIBUTIONS or not inner_programs(eqn)


def random_calls_in(jaxpr: AnyJaxpr) -> Iterator[RandomCall]:
    """Yield the calls whose values are used, in the program's order."""
    index_of = functools.cache(_Index)
    for visit in walk(jaxpr, select=_used_draws, enters=lambda eqn: not _is_one_draw(eqn)):
        if _is_one_draw(visit.eqn):
            call = _random_call(visit)
            if call.distribution:
                _follow(call, index_of(visit.body))
            yield call


def _called_function(eqn: Equation, stack: Stack) -> str:
    """Return the function of `jax.random` that the user has called, such as "categorical"."""
    for frame in stack.called:
        if internals.is_in_jax_random(frame.file):
            return frame.function
    return internals.jitted_name(eqn).strip("_") or "bits"


def _replayable_distribution(visit: Visit, function: str) -> str:
    """Return the draw's distribution, or nothing if torch's values cannot be put in its place."""
    eqn = visit.eqn
    distribution = internals.DISTRIBUTIONS.get(internals.jitted_name(eqn), "")
    # A host has no way into another process, nor into a `shard_map`.
    if jax.process_count() > 1 or any(caller.primitive.name == "shard_map" for caller in visit.callers):
        return ""
    # Differentiation can split a call in two, or give it further results.
    operand_types: list[Any] = [atom.aval for atom in eqn.invars]
    if len(eqn.outvars) != 1 or not any(map(is_key, operand_types)):
        return ""
    if distribution == "gamma" and any(map(internals.is_in_log_space, equations_inside(eqn))):
        return "loggamma"
    # `choice` looks its uniform numbers up in the running sum of its probabilities.
    if distribution == "uniform" and function == "choice":
        return "categorical"
    return distribution


def _is_repeat(eqn: Equation) -> bool:
    return internals.transformations_of(eqn).is_recomputed or REPEATED in internals.scope_path(eqn)


def _random_call(visit: Visit) -> RandomCall:
    eqn, _, callers = visit
    frames = [*frames_of(eqn, *callers), *current_frames()]
    stack = Stack.of(frames)
    function = _called_function(eqn, stack)
    location = stack.location(function)
    return RandomCall(
        eqn,
        distribution=_replayable_distribution(visit, function),
        function=function,
        location=location and dataclasses.replace(location, side="JAX"),
        callers=tuple(frame for frame in frames if is_users(frame.file)),
        is_repeat=any(map(_is_repeat, (eqn, *callers))),
        is_attention=any(frame.function == "dot_product_attention_weights" for frame in stack.called),
    )


# Following a draw to what it meets


class _Index:
    """Which equations of a program make and read each variable, so that following a draw visits few."""

    def __init__(self, body: Jaxpr) -> None:
        self.eqns = body.eqns
        self.makers: dict[Var, int] = {}
        self.readers: dict[Var, list[int]] = collections.defaultdict(list)
        self.filled: set[Var] = set()
        """The arrays of one repeated value, such as the zeros of dropout. They identify no place."""
        for position, eqn in enumerate(body.eqns):
            self.makers.update(dict.fromkeys(eqn.outvars, position))
            for var in set(variables(eqn.invars)):
                self.readers[var].append(position)
            if eqn.primitive.name == "broadcast_in_dim" and type_of(eqn.invars[0]).size == 1:
                self.filled.add(eqn.outvars[0])

    def readers_of(self, var: Var) -> list[Equation]:
        return [self.eqns[position] for position in self.readers[var]]

    def only_reader(self, var: Var, name: str) -> Equation | None:
        """Return the one equation that reads `var`, if there is no other and it has this primitive."""
        readers = self.readers_of(var)
        return readers[0] if [eqn.primitive.name for eqn in readers] == [name] else None

    def later_value(self, atom: Atom, drawn: Var) -> LaterValue | None:
        """Return how to compute `atom` before the draw. None if it needs a draw or a side effect."""
        needed = set()
        waiting = variables([atom])
        while waiting:
            position = self.makers.get(waiting.pop(), -1)
            if position < self.makers[drawn] or position in needed:
                continue
            eqn = self.eqns[position]
            if eqn.effects or _draws(eqn):
                return None
            needed.add(position)
            waiting += variables(eqn.invars)
        return LaterValue(atom, [self.eqns[position] for position in sorted(needed)])

    def uses(self, drawn: Var) -> Iterator[tuple[Equation, list[Atom]]]:
        """Yield each equation that reads the draw or something made from it, with its other operands."""
        derived = {drawn}
        waiting = set(self.readers[drawn])
        while waiting:
            position = min(waiting)
            waiting.remove(position)
            eqn = self.eqns[position]
            if eqn.primitive.name == "transpose":  # What it meets from here on is in another layout.
                return
            yield eqn, [atom for atom in eqn.invars if isinstance(atom, Literal) or atom not in derived]
            derived.update(eqn.outvars)
            waiting.update(*(self.readers[var] for var in eqn.outvars))

    def is_maximized(self, scores: Var, by: tuple[str, ...] = ("argmax", "top_k")) -> bool:
        """Return whether the program picks the largest of these."""
        for eqn in self.readers_of(scores):
            if eqn.primitive.name in by:
                return True
            if _keeps_ranks(eqn) and self.is_maximized(eqn.outvars[0], by):
                return True
        return False


def _keeps_ranks(eqn: Equation) -> bool:
    if eqn.primitive.name in ("mul", "div"):
        factor = eqn.invars[1]
        return isinstance(factor, Literal) and bool(factor.val > 0)
    return eqn.primitive.name in _KEEPING_RANKS


def _find_threshold(call: RandomCall, index: _Index) -> None:
    (drawn,) = call.eqn.outvars
    readers = index.readers_of(drawn)
    comparisons = [eqn for eqn in readers if eqn.primitive.name in _COMPARISONS]
    call.readers = len(readers)
    call.comparisons = len(comparisons)
    if len(comparisons) == 1 and not any(map(inner_programs, readers)):  # Those may compare it too.
        call.threshold = index.later_value(_other_operand(comparisons[0], drawn), drawn)
    addition = index.only_reader(drawn, "add")
    if addition is None or not index.only_reader(addition.outvars[0], "floor") or call.spacing:
        return
    added = _other_operand(addition, drawn)
    if type_of(added).size == 1:  # With the data in its place, this is stochastic rounding.
        call.threshold = index.later_value(added, drawn)
        call.is_floored = True


def _other_operand(eqn: Equation, var: Var) -> Atom:
    first, second = eqn.invars
    return second if first is var else first


def _written_numbers(eqn: Equation) -> list[float]:
    literals = [atom for atom in eqn.invars if isinstance(atom, Literal) and not np.ndim(atom.val)]
    return [float(np.real(atom.val)) for atom in literals]


def _past_guard(var: Var, index: _Index) -> Var:
    """Return `var + 1e-20` or `maximum(var, 1e-20)`, if only that reads `var`. Otherwise return `var`."""
    eqn = index.only_reader(var, "add") or index.only_reader(var, "max")
    if eqn is not None and any(0 < number <= _GUMBEL_GUARD for number in _written_numbers(eqn)):
        return eqn.outvars[0]
    return var


def _is_gumbel_max(drawn: Var, index: _Index) -> bool:
    """Return whether a uniform draw is used as in `argmax(logits - log(-log(uniform)))`."""
    noise = drawn
    for name in ("log", "neg", "log"):
        if (eqn := index.only_reader(_past_guard(noise, index), name)) is None:
            return False
        noise = eqn.outvars[0]
    if (negation := index.only_reader(noise, "neg")) is not None:
        scores = index.only_reader(negation.outvars[0], "add")
    else:
        scores = index.only_reader(noise, "sub")
        if scores is not None and scores.invars[1] is not noise:
            return False
    return scores is not None and index.is_maximized(scores.outvars[0], by=("argmax",))


def _probabilities_of_choice(drawn: Var, index: _Index) -> LaterValue | None:
    for eqn, _ in index.uses(drawn):
        sums = internals.searched_sums(eqn)
        if isinstance(sums, Var) and sums in index.makers:
            probabilities = internals.summed_probabilities(index.eqns[index.makers[sums]])
            return None if probabilities is None else index.later_value(probabilities, drawn)
    return None


def _is_guard(eqn: Equation, call: RandomCall, is_linear: bool) -> bool:
    """Return whether a clip only keeps its operand off 0 or 1. `is_linear` is said of that operand."""
    gaps = [min(abs(bound), abs(bound - 1)) for bound in _written_numbers(eqn)]
    if call.distribution == "uniform" and reads(eqn, call.eqn.outvars[0]):
        return all(gap <= _GUARD for gap in gaps)
    # `exp` and `sigmoid` come near these ends without crossing them. A bound of exactly 1 may be a real one.
    has_only_written_bounds = len(variables(eqn.invars)) == 1 and bool(gaps)
    return not is_linear and has_only_written_bounds and all(0 < gap <= _GUARD for gap in gaps)


def _uses_before_data(drawn: Var, index: _Index) -> Iterator[tuple[Equation, str, bool]]:
    """Yield each equation that reads only single numbers and what is made of the draw's elements.

    With it come its name, and whether the draw has only been shifted and scaled so far. A sum or a norm is
    not followed, since a bound on that is no bound on a rare element.
    """
    is_linear = {drawn: True}
    waiting = [drawn]
    while waiting:
        source = waiting.pop()
        for eqn in index.readers_of(source):
            if any(type_of(var).size > 1 and var not in is_linear for var in variables(eqn.invars)):
                continue
            name = internals.jitted_name(eqn) or eqn.primitive.name
            yield eqn, name, is_linear[source]
            for result in eqn.outvars:
                has_elements = name in _PARTS or type_of(result).size >= type_of(source).size
                is_number = name in _LINEAR or is_float(result.aval)
                if has_elements and is_number and result not in is_linear:
                    is_linear[result] = is_linear[source] and name in (*_LINEAR, *_PARTS)
                    waiting.append(result)


def _find_clips(call: RandomCall, index: _Index) -> None:
    (drawn,) = call.eqn.outvars
    # `_find_threshold` reads a uniform draw's comparisons.
    clips = _CLIPS if call.distribution == "uniform" else (*_CLIPS, *_COMPARISONS)
    for eqn, name, is_linear in _uses_before_data(drawn, index):
        is_compared_itself = call.distribution == "normal" and name in _COMPARISONS and reads(eqn, drawn)
        if is_compared_itself and _written_numbers(eqn) == [0]:
            call.is_sign_read = True
        elif name in clips and not _is_guard(eqn, call, is_linear):
            call.is_clipped = True


def _find_cuts(call: RandomCall, index: _Index) -> None:
    for eqn in index.readers_of(call.eqn.outvars[0]):
        threshold = eqn.invars[-1]
        if eqn.primitive.name in (*_COMPARISONS, "eq", "ne") and isinstance(threshold, Literal):
            call.cuts |= integer_cuts(eqn.primitive.name, float(threshold.val))


def _follow(call: RandomCall, index: _Index) -> None:
    """Follow the draw until it first meets another array, and note in `call` what is done with it."""
    (drawn,) = call.eqn.outvars
    if call.distribution == "categorical":
        call.operand = _probabilities_of_choice(drawn, index)
        return
    if call.distribution in ("normal", "uniform", "beta") and call.function == call.distribution:
        _find_clips(call, index)
    if call.distribution == "uniform":
        _find_threshold(call, index)
        call.picks_category = _is_gumbel_max(drawn, index)
    elif call.distribution == "integer":
        _find_cuts(call, index)
    for eqn, others in index.uses(drawn):
        name = eqn.primitive.name
        call.picks_branch |= name == "cond" and len(eqn.params["branches"]) > 2
        direct_use = (call.distribution, name) if others and reads(eqn, drawn) else None
        if direct_use == ("gumbel", "add"):
            call.operand = index.later_value(others[0], drawn)
            call.picks_category = index.is_maximized(eqn.outvars[0])
            return
        if direct_use not in _THRESHOLDING and (arrays := _informative(others, index.filled)):
            call.operand = _first_of_its_size(drawn, arrays, index)
            return


def _first_of_its_size(drawn: Var, arrays: Sequence[Var], index: _Index) -> LaterValue | None:
    for array in arrays:
        if is_float(array.aval) and type_of(array).size == type_of(drawn).size:
            return index.later_value(array, drawn)
    return None


def _informative(atoms: Sequence[Atom], filled: set[Var]) -> list[Var]:
    """Return the arrays whose values could tell one place in a model from another."""
    return [var for var in variables(atoms) if type_of(var).size > 1 and var not in filled]


# While the program runs


def read(values: Values, atom: Atom) -> Array | np.ndarray:
    if isinstance(atom, Literal):
        return np.asarray(atom.val, type_of(atom).dtype)
    return values[atom]


def _clamped_scaling(call: RandomCall) -> tuple[Var, list[Equation]]:
    body = body_of(call.program)
    standard = internals.standard_uniform(body)
    others = [eqn for eqn in body.eqns if eqn.outvars[0] is not standard]
    return standard, needed_for(body.outvars, others)


def uniform_scaling(call: RandomCall) -> tuple[Var, list[Equation]]:
    """Return the variable that is uniform between 0 and 1, and the equations that scale it to the range.

    Those end with `max(low, scaled)`. That is undone here, so that the call can be given any numbers at all.
    """
    standard, (*scaling, clamp) = _clamped_scaling(call)
    if clamp.primitive.name == "max":
        clamp = clamp.replace(invars=[clamp.invars[1]] * 2)
    return standard, [*scaling, clamp]


def permuted(call: RandomCall, operands: Sequence[Array], order: Array) -> Array:
    """Return what a call that shuffles gives, if it draws this `order`."""
    operand_types: list[Any] = [atom.aval for atom in call.eqn.invars]
    shuffled = next(x for x, aval in zip(operands, operand_types, strict=True) if not is_key(aval))
    axis = internals.shuffled_axis(body_of(call.program))
    return jnp.take_along_axis(jnp.broadcast_to(shuffled, call.shape), order, axis)


def _values_on_entry(call: RandomCall, operands: Sequence[Array]) -> Values:
    body, consts = internals.body_and_constants(call.program)
    return dict(zip([*body.constvars, *body.invars], [*consts, *operands], strict=True))


def _parameters(
    call: RandomCall, operands: Sequence[Array], evaluate: Evaluate
) -> dict[str, Array | np.ndarray]:
    """Return the parameters of the distribution.

    Differentiation may have moved parts of the function's body out of a loop, which changes its operands. So
    where it is possible, a parameter is read off the operation inside that uses it.
    """
    body = body_of(call.program)

    def inside(atom: Atom) -> Array | np.ndarray:
        return read(evaluate(needed_for([atom], body.eqns), _values_on_entry(call, operands)), atom)

    if call.distribution == "bernoulli":
        probability, _ = internals.bernoulli_probability(body)
        return {"probability": inside(probability)}
    if call.distribution == "integer":
        low, count = (inside(atom).astype(jnp.float32) for atom in internals.integer_range(body))
        return {"low": low, "high": low + count}
    if call.distribution in _WITH_SHAPE_PARAMETERS:
        return dict(zip(("parameter", "second parameter"), filter(is_float, operands), strict=False))
    return {}


def _uniform_limits(call: RandomCall, operands: Sequence[Array], evaluate: Evaluate) -> tuple[Array, Array]:
    """Return what the call makes of a standard draw of 0, and of 1."""
    standard, scaling = _clamped_scaling(call)
    (result,) = variables(body_of(call.program).outvars)

    def scaled(end: int) -> Array:
        drawn = jnp.full(call.shape, end, type_of(standard).dtype)
        return evaluate(scaling, _values_on_entry(call, operands) | {standard: drawn})[result]

    return scaled(0), scaled(1)


def surroundings(
    call: RandomCall, operands: Sequence[Array], values: Values, evaluate: Evaluate
) -> Surroundings:
    """Return them in float32. `values` are those of the program before the draw."""

    def ahead_of_time(later: LaterValue | None) -> Array | np.ndarray | None:
        return None if later is None else read(evaluate(later.eqns, values), later.atom)

    around = Surroundings(
        _parameters(call, operands, evaluate),
        _uniform_limits(call, operands, evaluate) if call.distribution == "uniform" else None,
        ahead_of_time(call.threshold),
        ahead_of_time(call.operand),
    )
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.float32), around)


def _dtype_of_answer(call: RandomCall) -> np.dtype:
    if call.distribution == "bernoulli" and call.dtype.kind == "b":
        return np.dtype(bool)
    if call.distribution == "permutation" or not is_float(call.eqn.outvars[0].aval):
        return np.dtype(np.int32)
    return jax.dtypes.canonicalize_dtype(np.float64)  # That is float32 without x64.


def _on_host(
    answer: Answer, call: RandomCall, dtype: np.dtype, key: Array, around: Surroundings
) -> np.ndarray:
    values = answer(call, np.asarray(key), jax.tree.map(np.asarray, around))
    values = np.array(values, dtype, order="C")
    return values[..., None].view(np.uint32) if dtype == np.float64 else values


def ask_host(
    answer: Answer, call: RandomCall, operands: Sequence[Array], around: Surroundings | None
) -> Array:
    """Return the values that the host gives, which are those of the standard distribution.

    The real run passes `around`, and asks in the program's order. Later runs only look their keys up.
    """
    key = jax.random.key_data(next(filter(is_key, operands)))
    dtype = _dtype_of_answer(call)
    # A callback may run in a thread without x64, so float64 travels as its bits.
    is_bits = dtype == np.float64
    if is_bits:
        result = jax.ShapeDtypeStruct((*call.shape, 2), np.uint32)
    else:
        result = jax.ShapeDtypeStruct(call.shape, dtype)
    callback = functools.partial(_on_host, answer, call, dtype)
    if around is None:
        values = jax.pure_callback(callback, result, key, Surroundings({}))
    else:
        values = io_callback(callback, result, key, around, ordered=True)
    return lax.bitcast_convert_type(values, dtype) if is_bits else values
