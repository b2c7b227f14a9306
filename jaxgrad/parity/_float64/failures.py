"""What happens if a float64 run raises an error.

The user's code, or a kernel, may raise anything when it is given float64. The check then goes on in the real
dtype, and its report says so. A slip in our own code would look the same. So an error that has the marks of
one is logged with its traceback, and the tests fail on any such record.
"""

import logging
import pathlib
import traceback

from jaxgrad.parity._memory import raise_if_fatal

_LOGGER = logging.getLogger(__name__)
_CHECKS = pathlib.Path(__file__).parents[1]
# The checks never raise one of these to say that something has no float64.
_SLIPS = (AssertionError, AttributeError, LookupError, NameError)


def note_if_slip(error: Exception) -> None:
    """Log an error that has been caught, if it looks like a bug of ours."""
    if not isinstance(error, _SLIPS):
        return
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    if pathlib.Path(innermost.filename).is_relative_to(_CHECKS):
        _LOGGER.debug("A float64 run has failed in the check's own code.", exc_info=error)


def tolerate(error: Exception) -> None:
    """Call this with the error of a float64 run, before going on without that run.

    It raises the error again if there is no going on, as when the memory is full.
    """
    raise_if_fatal(error)
    note_if_slip(error)
