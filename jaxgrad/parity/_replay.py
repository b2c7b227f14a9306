"""`replay`: the JAX side of whichever check a recording is from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jaxgrad.parity._function.check import memory_for, replay_function
from jaxgrad.parity._io.recording import PathLike, Recording, opened
from jaxgrad.parity._io.verdict import replayed
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._model.check import replay_model
from jaxgrad.parity._optimizer.check import replay_optimizer
from jaxgrad.parity._pipeline import checked_tolerance, exclusive, running


@exclusive
def replay(
    recording: Recording | PathLike,
    subject: Any,
    *,
    tolerance: float | None = None,
    save: PathLike | None = None,
    flax_fn: Callable[..., Any] | None = None,
) -> Report:
    """Run a JAX function, transformation or model on a recording's inputs, and compare. It needs no torch.

    Args:
        recording: From `record`, `record_optimizer` or `record_model`, or the path of a saved one.
        subject: The JAX function, the optax transformation, or the model. A model runs on the recorded
            weights.
        tolerance: Replaces the judge's rule with one bound, relative to each tensor's largest element.
        save: A path for the JAX side's own recording, which `diff` can compare with any other.
        flax_fn: For a model, as in `check_model`.

    Returns:
        The report that `check`, `check_optimizer` or `check_model` would give.

    Raises:
        RecordingError: The file is damaged or no recording.
        TypeError: `subject` is not the kind of thing that was recorded, or the recording is of a watched run.
        MemoryError: It would need more memory than is free, or has run out of it.
    """
    checked_tolerance(tolerance)
    reference = opened(recording)
    if reference.kind == "run":
        raise TypeError("this recording is of a watched run: give it to parity.check_run")
    if reference.kind == "model":
        return replay_model(reference, subject, flax_fn, tolerance, save)
    if flax_fn is not None:
        raise TypeError(f"flax_fn is for a model, but this is the recording of a {reference.kind}")
    with running("replay", memory_for([entry.value for entry in reference.entries[:1]])):
        if reference.kind == "function":
            return replay_function(reference, subject, tolerance, save)
        return replayed(reference, functools.partial(replay_optimizer, reference, subject), tolerance, save)
