"""Every threshold of every check. docs/judge.md explains them to users."""

# The formula

FLOOR = 2.0**-20
"""What an element may always differ by, as a share of its size plus the typical size: 8 float32 epsilons."""
FLOOR_64 = 2.0**-28
"""The same for float64 results. It has room for special functions that differ by library."""
MARGIN = 8
"""The factor on measured noise."""
RESOLUTION = 0.01
"""Noise that could hide a fault of this share settles nothing."""
CANCELLED = 2.0**-36
"""What float64 leaves of terms that cancel, as a share of their size."""
CANCELLED_AT_MOST = 2.0**-14
"""The limit on that, as a share of a tensor that is tiny and yet no mere rounding error."""
OUTSIZED = 2.0**6
"""Elements this many times the unit, such as a mask's, do not count as typical."""

# The precision

IMPRECISION = 100
"""How many times torch's rounding error the port may have."""
IMPRECISION_16 = 8
"""The same in half precision, where a hundred roundings would leave no digit."""
IMPRECISION_COARSER = 4
"""The same for a port that computes in a coarser dtype than any that torch uses."""
ROUNDINGS = 4
"""By how many of its own roundings a weight that was only watched may differ."""


class Measuring:
    """What decides how the evidence is taken, rather than how it is judged."""

    NUDGE = 2.0**-40
    """The share by which the reference's inputs are moved, to see how it amplifies float64's rounding."""
    JITTER = 2
    """By how many epsilons real inputs are moved, to see the rounding of code that has no float64."""
    WEIGHT_JITTER = 4
    """The same for the weights of a run that was only watched."""
    NOISE_TRIALS = 8
    """How many times those are moved at most."""
    CONSTANT_ROUNDING = 0.5
    """By how many epsilons a constant may have been rounded."""
    INPUT_DIGITS = 3
    """A float32 that is the rounding of a decimal with so few digits is taken for that decimal."""
    HALF_DIGITS = 2
    """The same for a constant in half precision."""
    PLAIN_BITS = 4
    """A number with so few significant bits, such as 2.5, is taken as it is."""
    WRITTEN_SIZE = 1024
    """A constant with more elements was computed, and not written out in decimals."""
    KINKS_BELOW = 64
    """Multiples of 1/2 below this are never nudged, since functions have their kinks there."""
    HALF_BITS = 16
    """A dtype of so many bits is half precision. A cast to fewer is always part of the formula."""


class Explaining:
    """What decides which hint a fault gets. None of it changes a verdict."""

    PATTERN = 100
    """A pattern, such as a transpose, has to shrink the difference so many times."""
    UNEXPLAINED = 0.3
    """A cause in a training step may leave this share of the difference."""
