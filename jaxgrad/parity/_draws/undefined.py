"""The results that torch does not define in a pass with forced draws.

A mask that is forced to drop everything makes torch's masked mean 0 / 0. Training may never get there, and a
port that divides by `maximum(count, 1)` is not wrong. So such elements prove no fault.
"""

import dataclasses

import numpy as np

from jaxgrad.parity._judge.keys import Key, Kind
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import is_float, wide
from jaxgrad.parity._pipeline import Ledger

_INFINITE = (
    "With a draw forced to a rare outcome, torch's result is infinite and the port's is not. That may be a "
    "guard of the port's, or a fault. Give both sides the same guard, or pass the numbers in as an input."
)


def has_nan(result: Measured) -> bool:
    return is_float(result.value) and bool(np.isnan(wide(result.value)).any())


def _only_torch_is_not_finite(reference: Measured, port: Measured) -> np.ndarray:
    if not is_float(reference.value) or port.value.dtype != reference.value.dtype:
        return np.array(False)
    if port.value.shape != reference.value.shape:
        return np.array(False)
    return ~np.isfinite(reference.value) & np.isfinite(port.value)


@dataclasses.dataclass
class Undefined:
    """Leaves those elements out of the port's results."""

    _has_infinity: bool = False

    def left_out(self, reference: Measured, port: Measured) -> Measured:
        """Return the port's result, with torch's own elements wherever only those are not finite."""
        is_undefined = _only_torch_is_not_finite(reference, port)
        if not is_undefined.any():
            return port
        self._has_infinity |= bool(np.isinf(reference.value[is_undefined]).any())
        exact = port.exact
        if exact is not None and reference.exact is not None:
            exact = np.where(is_undefined & ~np.isfinite(reference.exact), reference.exact, exact)
        value = np.where(is_undefined, reference.value, port.value)
        return dataclasses.replace(port, value=value, exact=exact)

    def enter(self, ledger: Ledger) -> None:
        """Unlike NaN, an infinity may be meant, as in masked logits. So leaving one out is an assumption."""
        if self._has_infinity:
            ledger.assume(Key("a forced draw", "its infinite results", kind=Kind.RANDOMNESS), _INFINITE)
