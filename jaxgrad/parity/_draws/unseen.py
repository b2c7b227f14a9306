"""What the watched steps of a loop have not shown about its draws, which cannot be forced there."""

from jaxgrad.parity._draws.draw import NUMPY, PYTHON
from jaxgrad.parity._draws.outcomes import has_tails, outcomes_of
from jaxgrad.parity._draws.replay import Replay


class UnseenBranches:
    """Collects the lines for `Report.unchecked`, step by step.

    `is_data_given` says that the port gets the model's own inputs, with all that the loop has drawn.
    """

    def __init__(self, is_data_given: bool) -> None:
        self._is_data_given = is_data_given
        self._is_seen: dict[tuple[str, str], bool] = {}  # By the place of a draw, and the outcome.
        self._generators: set[str] = set()

    def add_step(self, replay: Replay) -> None:
        for partner in replay.partners.values():
            draw = partner.draw
            has_shown_tails = has_tails(draw) and draw.has_crossed_clips and not draw.is_branch
            for outcome in outcomes_of(draw):
                key = str(draw.location or "an unknown line"), outcome.name
                self._is_seen[key] = self._is_seen.get(key, False) or outcome.is_seen or has_shown_tails
        # Only the state of these generators shows, and picking a batch moves that just as a coin does.
        for draw in replay.unknown:
            if draw.is_data and draw.source in (NUMPY, PYTHON) and not self._is_data_given:
                self._generators.add(draw.source)

    def unchecked(self) -> list[str]:
        places = dict.fromkeys(place for (place, _), is_seen in self._is_seen.items() if not is_seen)
        lines = []
        for place in places:
            lines.append(
                f"the other side of the random branch at {place} (run `check_model`, which forces it, with "
                "that line in the model or in `torch_fn`)"
            )
        for source in sorted(self._generators):
            lines.append(
                f"what the loop draws from {source} outside the model, which is taken to only make the "
                "batches (draw anything else with torch, so that it is compared)"
            )
        return lines
