"""A few steps of a torch training loop, as `watch` saw them."""

from __future__ import annotations

from jaxgrad._bridge.mapping import Mapping, pairing_of
from jaxgrad.parity._io.fields import Call, Float64Facts, WatchedStep
from jaxgrad.parity._io.recording import PathLike, Recording
from jaxgrad.parity._loop.phases import joined, rounds
from jaxgrad.parity._model.stored import stored_pairing


class Run(Recording):
    """What `watch` saw. `check_run` takes it, or the path that it was saved to."""

    @property
    def steps(self) -> list[WatchedStep]:
        """What was seen in each round of the loop's optimizers."""
        phases = self.given["steps"]
        return [joined(phases[one.start : one.stop]) for one in rounds(phases)]

    @property
    def inputs(self) -> list[list[Call]]:
        """For each step the model's calls, as `(args, kwargs)` in NumPy. Accumulation makes several."""
        return [step["calls"] for step in self.steps]

    def save(self, path: PathLike, mapping: Mapping | None = None) -> None:
        """Write the file atomically. With `mapping`, `check_run` needs only the JAX model, and no torch.

        Args:
            path: The file to write.
            mapping: From `port.match`, for the watched model.
        """
        if mapping is not None:
            self.given["pairing"] = stored_pairing(pairing_of(mapping))
        super().save(path)

    @property
    def twin(self) -> Float64Facts | str:
        """What holds for its float64 run, or why it has none."""
        return self.given["twin"]

    def __repr__(self) -> str:
        return f"Run({len(self.steps)} steps, from {self.source})"
