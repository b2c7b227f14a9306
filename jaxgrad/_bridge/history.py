"""What has happened to a run since `resume` brought it to JAX.

`resume` starts a `History`, and each `hand_back` brings it up to date. It answers two questions that the
objects themselves cannot. `hand_back` asks whether it was given the trained weights: if the optimizer has
stepped and their checksum is the same, it was not. `write_checkpoint` asks how many steps the loop has taken,
to move the checkpoint's counters on by as many.
"""

import dataclasses
from typing import NamedTuple


class Handover(NamedTuple):
    """The JAX side at a moment when torch had the same weights and state.

    Attributes:
        largest_step: The largest step count of a parameter. A step that a loss scaler skips adds nothing.
        summed_steps: The sum of all parameters' step counts, which changes if any of them takes a step.
        checksum: The checksum of the weights.
    """

    largest_step: int = 0
    summed_steps: int = 0
    checksum: int | None = None


@dataclasses.dataclass
class History:
    """The defaults are for a run that was resumed in another process, of which nothing is known.

    Attributes:
        first_count: The loop's number of updates at `resume`.
        first: The handover at `resume`.
        latest: The handover at the last `hand_back`, or at `resume` if there has been none.
        counts_skipped_steps: Whether the state's count includes the steps that a loss scaler has skipped.
        average_every: After how many steps the average takes the weights.
        loop_steps: The loop's steps between the two handovers, including the skipped ones. It is None if
            nothing has counted those.
        steps_since_average: The steps since the average last took the weights, at the latest handover.
    """

    first_count: int = 0
    first: Handover = dataclasses.field(default_factory=Handover)
    latest: Handover = dataclasses.field(default_factory=Handover)
    counts_skipped_steps: bool = True
    average_every: int = 1
    loop_steps: int | None = 0
    steps_since_average: int = 0

    @property
    def optimizer_steps(self) -> int:
        """The steps that the optimizer has really taken between the two handovers."""
        return self.latest.largest_step - self.first.largest_step
