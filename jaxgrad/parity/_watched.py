"""A few steps of a torch training loop, as `watch` saw them."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np

from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_count
from jaxgrad.parity._pairing import pairing_of
from jaxgrad.parity._recording import PathLike, Recording

Arrays = dict[str, np.ndarray]
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Step(TypedDict):
    """One step, as it is stored. All dicts go by torch's names of the tensors."""

    calls: list[Call]
    before: Arrays
    after: Arrays
    grads: Arrays
    """As the optimizer got them."""
    norms: dict[str, float]
    """Of the gradients as the backward passes left them, before any clipping."""
    state: dict[str, Arrays]
    groups: dict[str, dict[str, Any]]
    skipped: bool
    is_random: bool
    autocast: str | None


class Run(Recording):
    """What `watch` saw. `check_run` takes it, or the path that it was saved to."""

    @property
    def steps(self) -> list[Step]:
        return self.given["steps"]

    @property
    def inputs(self) -> list[list[Call]]:
        """For each step the model's calls, as `(args, kwargs)` in NumPy. Accumulation makes several."""
        return [step["calls"] for step in self.steps]

    def save(self, path: PathLike, mapping: Mapping | None = None) -> None:
        """Write the file atomically. With `mapping`, `check_run` needs only the JAX model, and no torch."""
        if mapping is not None:
            self.given["pairing"] = pairing_of(mapping).to_dict()
        super().save(path)

    def __repr__(self) -> str:
        return f"Run({len(self.steps)} steps, from {self.source})"


@contextlib.contextmanager
def watch(torch_model: Any, steps: int = 4) -> Iterator[Run]:
    """Observe the first steps of any torch loop inside the block, for `check_run`. It changes no number.

    The loop may make its optimizer inside, and may go on for longer. Each step keeps a copy of the weights,
    the gradients and the optimizer's state.

    Args:
        torch_model: The module that is trained, or a mapping from `port.match`, which `save` then stores too.
        steps: How many. One that a loss scaler skips counts.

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
    from jaxgrad.parity._watch import observing

    check_count("steps", steps)
    run = Run("run", f"torch {torch.__version__}", {"steps": [], "pairing": None}, [], [])
    if isinstance(torch_model, Mapping):
        run.given["pairing"], torch_model = pairing_of(torch_model).to_dict(), torch_model.torch_model
    if not isinstance(torch_model, torch.nn.Module):
        raise TypeError(f"torch_model must be a torch.nn.Module, got {type(torch_model).__name__}")
    with observing(torch_model, run, steps):
        yield run
    if len(run.steps) < steps:
        run.unchecked.append(f"steps after {len(run.steps)}, where the loop ended")
