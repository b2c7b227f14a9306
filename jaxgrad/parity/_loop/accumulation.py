"""How many calls of the user's step make one step of torch's.

Under `optax.MultiSteps`, the step is called once for each micro-batch, and only the last call moves the
weights. So calls that only gather gradients belong to one step, together with the call that uses those.

A call counts as gathering only if it keeps an array that may be a gradient or a batch. A counter, a logged
loss or a key is none. Otherwise a warm-up that wrongly starts from 0 would be taken for a micro-batch.

But a step with a learning rate of 0 moves no weight either, and nor does one that a loss scaler skips. If the
optimizer counts its updates, that tells them apart. Otherwise torch's loop does: if it first moves in its
second step, and the port in its sixth call, then each step takes three calls.
"""

import enum
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxgrad._bridge.devices import is_key, on_host
from jaxgrad._bridge.models import is_array
from jaxgrad._params import PyTree
from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.keys import Kind
from jaxgrad.parity._judge.tolerances import Watching
from jaxgrad.parity._loop.jax_side import Found
from jaxgrad.parity._loop.optimizer_state import finished_steps, has_multi_steps
from jaxgrad.parity._loop.run import joined, rounds
from jaxgrad.parity._loop.user_step import Carried, Leaves


class Batches:
    """The user's batches, which are read only as far as they are needed, since they may never end."""

    def __init__(self, first: Iterable[PyTree], rest: Iterable[PyTree] = ()) -> None:
        self._read = list(first)
        self._rest = iter(rest)

    def part(self, start: int, count: int) -> list[PyTree]:
        """Return so many, or fewer at their end."""
        self._read += itertools.islice(self._rest, max(start + count - len(self._read), 0))
        return self._read[start : start + count]


class Progress(enum.Enum):
    """What one call has done."""

    GATHERED = enum.auto()
    """It has only kept gradients or data for a later call."""
    COUNTED = enum.auto()
    """Its optimizer has counted an update."""
    MOVED = enum.auto()
    """It has moved a trained weight, and nothing counts that."""
    NOTHING = enum.auto()


def _changed_arrays(before: Carried, after: Carried) -> Leaves:
    if len(before.arrays) != len(after.arrays):
        return after.arrays
    pairs = zip(before.arrays, after.arrays, strict=True)
    return [b for a, b in pairs if not is_key(b) and not np.array_equal(on_host(a), on_host(b))]


def _may_be_gathered(x: jax.ShapeDtypeStruct, least_axes: int) -> bool:
    is_random_key = is_key(x) or (x.dtype == np.uint32 and x.shape[-1:] == (2,))
    return not is_random_key and len(x.shape) >= least_axes


def progress_of(
    before: Carried, after: Carried, results: Found, trained: Collection[str], kept_outside: Leaves
) -> Progress:
    if finished_steps(before.optimizer()) != finished_steps(after.optimizer()):
        return Progress.COUNTED
    updates = [x for key, x in results.items() if key.kind is Kind.UPDATE and key.name in trained]
    if any(map(np.any, updates)):
        return Progress.MOVED
    if has_multi_steps(after.optimizer()):
        return Progress.GATHERED
    least_axes = 1 if any(x.size > 1 for x in updates) else 0
    kept = [*kept_outside, *_changed_arrays(before, after)]
    return Progress.GATHERED if any(_may_be_gathered(x, least_axes) for x in kept) else Progress.NOTHING


def _is_same_leaf(a: PyTree, b: PyTree) -> bool:
    if not (is_array(a) and is_array(b)):
        return a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)
    first, second = (on_host(jax.random.key_data(x) if is_key(x) else x) for x in (a, b))
    return np.array_equal(first, second)


def is_one_batch_repeated(step: WatchedStep, batches: Sequence[PyTree]) -> bool:
    """Return whether torch has made a single backward pass, which these equal batches cannot be parts of."""
    if len(step.losses) != 1 or len(batches) != 2:
        return False
    first, second = map(jax.tree.leaves, batches)
    # Without an array, the step gets its data elsewhere.
    return len(first) == len(second) and any(map(is_array, first)) and all(map(_is_same_leaf, first, second))


def _has_moved(step: WatchedStep) -> bool:
    return any(not np.array_equal(step.before[name], step.after[name]) for name in step.grads)


def calls_in_step(calls: Iterator[Progress], ahead: Sequence[WatchedStep]) -> int | None:
    """Return how many of the calls make the next step, or None if none of them ends one.

    Args:
        calls: What each of the next calls does. It is made only when that is asked for.
        ahead: torch's phases from here on, but for the skipped ones that the port is not given.
    """
    steps = [joined(ahead[span.start : span.stop]) for span in rounds(ahead)]
    skipped = len(list(itertools.takewhile(lambda step: step.skipped, steps)))
    motionless = len(list(itertools.takewhile(lambda step: not _has_moved(step), steps)))
    most_calls = (motionless + 1) * max(
        [Watching.MOST_MICRO_BATCHES, *(2 * len(step.losses) for step in steps)]
    )
    for count, progress in enumerate(itertools.islice(calls, most_calls), 1):
        if progress is Progress.NOTHING and count == 1:
            return 1
        if progress in (Progress.COUNTED, Progress.MOVED):
            steps_covered = 1 + (skipped if progress is Progress.COUNTED else motionless)
            # Calls that do not divide among those steps are no micro-batches.
            return 1 if count % steps_covered else count // steps_covered
    return None
