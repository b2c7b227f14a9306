"""What happens if the search for a line raises an error.

The verdict does not depend on the search, so the user still gets it, and is told why it has no line. But the
error may be a bug of ours. It is logged with its traceback, and the tests fail on any such record.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._memory import is_exhaustion

_LOGGER = logging.getLogger(__name__)


@dataclasses.dataclass
class Attempt:
    """One part of the search.

    Attributes:
        failure: Why it has ended early. Empty if it has not.
        known_limit: What the search is known not to manage in this program. An error is then no bug.
    """

    failure: str = ""
    known_limit: str = ""

    def note_limits_of(self, program: Program) -> None:
        # The search runs the program piece by piece, and a mutable array cannot pass between two pieces.
        if program.jaxpr is not None and program.unrolled.has_refs:
            self.known_limit = "the port has a mutable array, which the search cannot follow"


@contextlib.contextmanager
def searching() -> Iterator[Attempt]:
    """Run a part of the search. An error ends the block, and goes no further."""
    attempt = Attempt()
    try:
        yield attempt
    except Exception as error:
        if is_exhaustion(error):
            attempt.failure = "there was too little memory or disk space to look for it"
        elif attempt.known_limit:
            attempt.failure = attempt.known_limit
        else:
            _LOGGER.debug("The search for a line has failed.", exc_info=True)
            attempt.failure = (
                f"the search for it raised {type(error).__name__}, which is a bug in jaxgrad (the logger "
                f'"{__name__.partition("._")[0]}" has the traceback, at the level DEBUG)'
            )
