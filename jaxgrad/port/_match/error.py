"""The text of a `MatchError`: what to do, then a few of the problems, and last the arguments to paste.

    Pass rename={'classifier': 'head'} to match. Without that, the models do not match:
      - torch's classifier.weight of shape (2, 4) has no counterpart in Flax (and 1 more like it)
      - Flax's head.bias of shape (2,) has no counterpart in torch (and 1 more like it)
    These follow from the structure. Add them to match(...), and confirm them with check_model:
    rename={
        'classifier': 'head',
    },

Programs evaluate all from the first line that starts with `rename=` or `layouts=`, so no earlier line may.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jaxgrad.port._match.advice import Advice, numbers_starred

_LONGEST_INLINE = 200
# The numbers of lines for each kind of problem: torch's leftovers, JAX's leftovers, and all others.
_FEWEST_LINES = 2
_MOST_LINES = 6


class MatchError(ValueError):
    """Two models do not pair up. The message opens with what to do, and ends with arguments to paste.

    Attributes:
        problems: Every reason. The message shows only a few.
        advice: The lines of a `rename=` and a `layouts=`, to add to those that were given. A `...` stands
            where the structure does not decide.
    """

    def __init__(self, problems: list[str], advice: Sequence[str] = ()) -> None:
        super().__init__(problems, advice)
        self.problems = problems
        self.advice = advice
        self._opening = "The models do not match:"
        self._summary = problems

    def __str__(self) -> str:
        lines = [self._opening, *(f"  - {line}" for line in self._summary)]
        if self.advice:
            lines += [
                "These follow from the structure. Add them to match(...), and confirm them with check_model:",
                *self.advice,
            ]
        return "\n".join(lines)


class Leftover(NamedTuple):
    """Where a tensor without a counterpart is. `side` is "torch" or "jax"."""

    side: str
    layer: str


def _what_to_pass(advice: Advice, given: Collection[str]) -> str:
    """Return the advice as a sentence without its full stop. `given` names the user's own arguments."""
    arguments = {}
    if advice.rename or advice.blanks:
        arguments["rename"] = advice.rename
    if advice.layouts:
        arguments["layouts"] = advice.layouts
    inline = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    if advice.blanks or len(inline) > _LONGEST_INLINE:
        names = " and ".join(f"{name}=" for name in arguments)
        sentence = f"Pass the {names} at the end of this message to match"
    else:
        sentence = f"Pass {inline} to match"
    if any(name in given for name in arguments):
        sentence += ", merged with the entries that you already pass"
    if advice.blanks:
        sentence += ", and fill in each `...` from its candidates"
    return sentence


def _opening(advice: Advice, given: Collection[str], is_settled: bool, has_leftovers: bool) -> str:
    if not advice.lines():
        if not has_leftovers:
            return "The models do not match:"
        return (
            "The models do not match. Give each tensor below a counterpart of its shape, name that with "
            "rename=, or list the tensor in ignore= if nothing reads it:"
        )
    sentences = [f"{_what_to_pass(advice, given)}."]
    if any(len(fitting) > 1 for fitting in advice.fitting_layouts.values()):
        sentences.append("Several layouts fit the shapes, so confirm this guess with check_model.")
    if is_settled:
        sentences.append("Without that, the models do not match:")
    elif advice.blanks:
        sentences.append("As it is, the models do not match:")
    else:
        sentences.append("That does not settle all, and match will then list what is left. As it is:")
    return " ".join(sentences)


def _summary(problems: list[str], leftovers: Mapping[str, Leftover], unsettled: Collection[str]) -> list[str]:
    """Return a line for each layer or list of layers, and only a few for those that the advice settles."""
    kinds: dict[str, dict[str, list[str]]] = {"other": {}, "torch": {}, "jax": {}}
    for problem in sorted(problems, key=lambda problem: problem not in unsettled):
        kind, subject = leftovers.get(problem, ("other", problem))
        kinds[kind].setdefault(numbers_starred(subject), []).append(problem)

    lines = []
    not_shown = 0
    for groups in kinds.values():
        for position, (first, *others) in enumerate(groups.values()):
            limit = _MOST_LINES if first in unsettled else _FEWEST_LINES
            if position >= limit:
                not_shown += 1 + len(others)
            elif others:
                lines.append(f"{first} (and {len(others)} more like it)")
            else:
                lines.append(first)
    if not_shown:
        lines.append(f"and {not_shown} more, which are in this error's `problems`")
    return lines


def match_error(
    problems: list[str],
    leftovers: Mapping[str, Leftover],
    advice: Advice,
    unsettled: Collection[str],
    given: Collection[str],
) -> MatchError:
    """Return the error for these problems.

    Args:
        leftovers: The problems that are about a tensor without a counterpart.
        unsettled: The problems that `match` finds when it is tried with the advice.
        given: The names of the arguments that the user has passed.
    """
    error = MatchError(problems, advice.lines())
    error._opening = _opening(advice, given, is_settled=not unsettled, has_leftovers=bool(leftovers))
    error._summary = _summary(problems, leftovers, unsettled)
    return error
