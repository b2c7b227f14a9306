"""What happens if the search for a line raises an error.

The verdict does not depend on the search, so the user still gets it, and is told why it has no line. But the
error may be a bug of ours. It is logged with its traceback, and the tests fail on any such record.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from jaxgrad.parity._memory import is_exhaustion

_LOGGER = logging.getLogger(__name__)


@dataclasses.dataclass
class Attempt:
    """`failure` says why the search has ended early. It is empty if it has not."""

    failure: str = ""


@contextlib.contextmanager
def searching() -> Iterator[Attempt]:
    """Run a part of the search. An error ends the block, and goes no further."""
    attempt = Attempt()
    try:
        yield attempt
    except Exception as error:
        if is_exhaustion(error):
            attempt.failure = "there was too little memory or disk space to look for it"
        else:
            _LOGGER.debug("The search for a line has failed.", exc_info=True)
            first_line, _, _ = str(error).partition("\n")
            attempt.failure = f"the search for it raised {type(error).__name__}: {first_line}"
