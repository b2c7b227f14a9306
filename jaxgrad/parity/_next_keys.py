"""Whether the port's next call draws with other keys, where one trace cannot show that.

A key that the port splits in Python is a constant in its trace, as one that never changes is. So the next
call is made too, and the keys of the two are compared.
"""

from collections.abc import Callable, Hashable, Iterable

from jaxgrad._params import PyTree
from jaxgrad.parity._draws.jax_side import RandomCall
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._judge.keys import Key, Kind
from jaxgrad.parity._outside.isolated import Isolated
from jaxgrad.parity._pipeline import Ledger


def assume_another_key(ledger: Ledger, error: Exception) -> None:
    """Call this if the second call has raised, as when the user has provided one key only."""
    ledger.assume(
        Key("the port's key", "whether it changes from call to call", kind=Kind.RANDOMNESS),
        "The check calls the port twice to see that, and a second call has raised "
        f"{type(error).__name__}. Provide for two calls, or have the port draw with a key that it is given.",
    )


def _lines_and_keys(replay: Replay) -> set[tuple[Hashable, bytes]]:
    return {(request.call.callers, request.key.tobytes()) for request in replay.requests}


def with_same_key(calls: Iterable[RandomCall], first: Replay, second: Replay) -> list[RandomCall]:
    """Return those of the calls that have had one key in both runs."""
    lines = {line for line, _ in _lines_and_keys(first) & _lines_and_keys(second)}
    return [call for call in calls if call.callers in lines]


def drawn_by(run: Callable[[], PyTree]) -> Replay:
    replay = Replay()
    program = Program(run)
    program.play(replay)
    program.real()
    return replay


def not_advanced_outside(
    fixed: list[RandomCall], function: Isolated, run: Callable[[Isolated], PyTree], ledger: Ledger
) -> list[RandomCall]:
    """Return those of the draws that are `fixed` in a trace whose key does not advance in Python either.

    `run` makes one call of the function that it is given, on concrete inputs.
    """
    if not fixed or not function.has_changed_anything:
        return fixed
    run(function)  # Without a trace, what it leaves for the next call has no tracers.
    later = function.advanced()
    first = drawn_by(lambda: run(function))
    try:
        second = drawn_by(lambda: run(later))
    except Exception as error:
        assume_another_key(ledger, error)
        return []
    return with_same_key(fixed, first, second)
