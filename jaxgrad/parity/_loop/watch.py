"""`watch`: recording a few steps of a torch training loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxgrad._bridge.mapping import Mapping, pairing_of
from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_count
from jaxgrad.parity._loop.run import Run
from jaxgrad.parity._model.stored import stored_pairing


@contextlib.contextmanager
def watch(
    torch_model: Any, steps: int = 4, *, float64: bool = True, average: Any = None, scaler: Any = None
) -> Iterator[Run]:
    """Observe the first steps of any torch loop inside the block, for `check_run`. It changes no number.

    A step is one round in which each of the loop's optimizers steps at least once. The loop may make those
    inside the block, may draw random numbers, and may go on for longer. What changes in a step waits in a
    temporary file. The run is filled in when the block ends.

    Args:
        torch_model: The module that is trained, or a mapping from `port.match`, which `save` then stores too.
        steps: How many. One that a loss scaler skips counts.
        float64: Repeat the watched steps in float64 as they run. Without that, watching is quicker and
            takes less memory, but the check may be inconclusive, and always is in half precision.
        average: The loop's `AveragedModel`, or its copy of the model, to compare with `optim.ema` or
            `optim.swa`.
        scaler: The loop's `GradScaler`, to compare its scale with `optim.grad_scaler`'s.

    Raises:
        MemoryError: It would need more memory than is free. Or the float64 run ran out of it, which is raised
            once the loop has ended.

    Examples:
        >>> layer = torch.nn.Linear(2, 1)
        >>> with parity.watch(layer, steps=2) as run:
        ...     optimizer = torch.optim.SGD(layer.parameters())
        ...     for x in torch.ones(3, 2):
        ...         layer(x).backward()
        ...         optimizer.step()
        >>> run.inputs[1]
        [((array([1., 1.], dtype=float32),), {})]
    """
    torch = require()
    from jaxgrad.parity._loop.torch_side import observing

    check_count("steps", steps)
    run = Run("run", f"torch {torch.__version__}", {"steps": [], "pairing": None}, [], [])
    if isinstance(torch_model, Mapping):
        run.given["pairing"] = stored_pairing(pairing_of(torch_model))
        torch_model = torch_model.torch_model
    if not isinstance(torch_model, torch.nn.Module):
        raise TypeError(f"torch_model must be a torch.nn.Module, got {type(torch_model).__name__}")
    with observing(torch_model, run, steps, float64, average, scaler):
        yield run
    if len(run.steps) < steps:
        run.unchecked.append(f"steps after {len(run.steps)}, where the loop ended")
