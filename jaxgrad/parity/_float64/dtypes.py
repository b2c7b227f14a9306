"""What a program does with each dtype, which tells rounding that is meant from rounding that happens."""

import dataclasses

import numpy as np

from jaxgrad.parity._judge.numbers import bits, epsilon, is_float_dtype, is_half
from jaxgrad.parity._judge.tolerances import Measuring


@dataclasses.dataclass
class DtypeUse:
    given: set[np.dtype] = dataclasses.field(default_factory=set)
    """Of the inputs and the results."""
    cast: set[np.dtype] = dataclasses.field(default_factory=set)
    """That other floats are cast to."""
    computed: set[np.dtype] = dataclasses.field(default_factory=set)
    """That arithmetic is done on."""

    def deliberate(self) -> frozenset[np.dtype]:
        """A program that casts to a narrow dtype only to cast back is quantising, and so is any float8."""
        used = [dtype for dtype in self.given | self.computed if is_float_dtype(dtype)]
        finest = min(map(epsilon, used), default=0)
        deliberate = set()
        for dtype in self.cast:
            is_round_trip = is_half(dtype) and dtype not in used and epsilon(dtype) > finest
            if is_round_trip or bits(dtype) < Measuring.HALF_BITS:
                deliberate.add(dtype)
        return frozenset(deliberate)

    def coarsest(self) -> str:
        used = (self.given | self.computed) - self.deliberate()
        return max([np.dtype(float), *filter(is_float_dtype, used)], key=epsilon).name
