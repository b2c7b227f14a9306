"""Every threshold of every check. docs/verdicts.md explains them to users."""

# The formula

FLOOR = 2.0**-20
"""What an element may always differ by, as a share of its size plus the typical size: 8 float32 epsilons."""
FLOOR_64 = 2.0**-28
"""The same for float64 results. It has room for special functions that differ by library."""
MARGIN = 8
"""The factor on measured noise."""
HEAVY_TAIL = 4
"""Normal noise reaches so many times its typical size.

Noise that goes further counts up to this much more.
"""
NOISIEST = 0.01
"""Any element may have the noise that only this share of the elements of its size exceed."""
LUCK = 2.0**16
"""Beyond that, one sample is taken to underestimate an element's noise by at most this factor."""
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
FEW = 3
"""In a result with so few elements, torch's rounding error may be tiny by luck."""
FLIPS = 8
"""In so many elements of a trained tensor, rounding may turn a tiny gradient round, and with it the step."""
FLIPPED_SHARE = 2.0**-7
"""Or in this share of them, since a larger tensor has more tiny gradients."""
ROUNDINGS = 4
"""How many typical roundings of a weight its change may be off by, since the optimizer rounds it twice."""
AMPLIFIED = 2.0**16
"""How much an optimizer may scale up what float64 leaves of a gradient that has cancelled."""

# Trust in a float64 run

FAR = 16
"""A float64 run that is so many epsilons from its own real result may be another function."""
STRAY = 2.0**-13
"""A share of the typical element that rounding alone does not take from torch's result."""
MOST = 0.25
"""Without float64 runs, a step is wrong for certain only if this share of its elements is."""


class Measuring:
    """What decides how the evidence is taken, rather than how it is judged."""

    NUDGE = 2.0**-40
    """The share by which the reference's inputs are moved, to see how it amplifies float64's rounding."""
    CLOSE = 64
    """Outputs that differ by so few epsilons are judged only together with the gradients."""
    FAR_OFF = 512
    """Outputs that differ by so many epsilons will need a line, so torch's float64 run is traced at once."""
    CERTAIN = MARGIN * HEAVY_TAIL
    """Float64 results that are so many times further apart than from the real ones need no noise measured."""
    LARGE_COTANGENT = 2.0**12
    """The factor on cotangents that shows clipping. Times a normal draw, it still fits float16."""
    LINEAR = 1e-3
    """Gradients that follow that factor to this share of their largest element are linear in it."""
    JITTER = 2
    """By how many epsilons a result that has no float64 is in doubt."""
    ROUNDING_TRIALS = 2
    """How many times torch's rounding is simulated, for a result with `FEW` elements."""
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
    FAINT_ROW = 2.0**-6
    """A row of a gradient that is under this share of the typical row has less noise, in proportion."""
    LAZY_SIZE = 1 << 15
    """A weight with so many elements is widened only while an operation uses it."""
    STEPWISE_SIZE = 1 << 23
    """A JAX program with so many elements in its arguments is run piece by piece."""
    SAME_LAYOUT = 0.05
    """Outputs that agree to this share of their largest element were computed in the same layout."""
    HALF_BITS = 16
    """A dtype of so many bits is half precision. A cast to fewer is always part of the formula."""


class Sampling:
    """What decides whether two fresh tensors were drawn alike."""

    FALSE_ALARMS = 5e-4
    """The chance, at most, that any tensor of a right model is called a fault."""
    MISFIT = 1e-2
    """The chance, at most, that the initializer which torch has used is not recognised."""
    LARGEST_SAMPLE = 1 << 20
    """A larger tensor is sampled."""
    ENOUGH = 6
    """So many elements, times the square of the critical score, show a spread that is twice as large."""
    REPEATS = 16
    """So many equal elements are no coincidence, even in half precision."""
    ORTHOGONAL = 1e-3
    """A matrix is orthogonal if its Gram matrix is this near the identity, relative to a random matrix's."""
    SMOOTH = 0.5
    """Neighbours that are this much alike were computed, and not drawn."""


class Locating:
    """What decides at which line the results are said to first differ. None of it changes a verdict."""

    EQUAL = 1e-12
    """Values that are this close differ only by float64's rounding."""
    UNRELATED = 1e-2
    """Values that are this far apart are not the same one with a small fault."""
    JUMP = 10
    """Two traces diverge where their distance grows so many times at once."""
    AMPLIFIED = 1e3
    """A difference that would have to grow more than this does not account for a failure."""
    HIT = 3e-3
    """A number is found in a tensor if it is this near an element, as a share of the elements' spacing."""
    CANCELLED = 0.5
    """A value that is this far from its float64 run is nothing but rounding."""
    MASKED = 1e8
    """Elements beyond this are taken for a mask's."""
    POSITION_BITS = 12
    """Constants with so few significant bits are taken for positions."""
    LARGEST_ARRANGED = 1 << 22
    """A larger tensor is known only by its numbers, and not by their order."""
    LARGEST_SKETCHED = 1 << 22
    """In a model a larger tensor is passed over, since sorting it is slow."""
    NEARLY_EQUAL = 0.9999
    """Two values that are correlated like this are taken for the same one with a small fault."""
    LARGEST_IN_PIECES = 1 << 20
    """A larger tensor is not recognised if the port computes it in pieces."""
    LARGEST_COUNT = 4096
    """A sum is recognized in a mean of up to so many terms. Among larger counts, one fits by chance."""
    SUSPECTS = 8
    """So many lines of each side are listed."""
    WINDOW = 64
    """Those are taken from so many of the values that follow the fault."""
    CANDIDATES = 12
    """So many values of each side are considered for a repair, and so many after it may confirm it."""
    TRIALS = 8
    """So many repairs of one fault are tried."""
    CORRELATED = 0.3
    """Two values that are less alike than this are not tried in each other's place."""
    MOST_FAULTS = 6
    """The search goes on past so many faults."""
    LARGE_WEIGHT = 1 << 16
    """The gradient of a weight with so many elements is passed over."""
    LARGEST_WATCHED = 1 << 19
    """In a training loop a larger tensor is passed over, since every step is traced, right or wrong."""
    LARGEST_KEPT = 1 << 14
    """A loop's trace has the elements of the forward values up to this size."""
    MOST_KEPT = 1 << 18
    """It has so many elements in all. The largest values are left out first."""


class Explaining:
    """What decides which hint a fault gets. None of it changes a verdict."""

    PATTERN = 100
    """A pattern, such as a transpose, has to shrink the difference so many times."""
    UNEXPLAINED = 0.05
    """A cause in a training step may leave this share of the difference."""
    SAME_FACTOR = 0.01
    """Two factors on the gradients that are this close are taken for one."""
    SAME_GRADIENT = 1e-5
    """A factor on a gradient that is this close to 1 is none."""
    SAME_RATE = 1e-4
    """Two learning rates that are this close are taken for one."""
    SAME_CLIPPING = 2e-3
    """Gradients that have shrunk by factors this close have been clipped together."""
    NO_GRADIENT = 2.0**-21
    """A factor on a gradient that is this small is a zero, but for float32's rounding."""
    FAINT = 1e-4
    """A gradient with this share of the norm of all may be only rounding, and shows no factor."""
    SAME_POWER = 1e-3
    """The same for the logarithm of a factor, and a whole power of two."""
    LEAST_LOSS_SCALE = 2.0**7
    """A power of two above this is taken for a loss scaler's."""


class Replaying:
    """What steers the pairing of random draws. The results are judged as any others are."""

    SAME_OPERAND = 1e-6
    """Two draws meet the same tensor if the correlation of its samples is this close to 1."""
    LIKE_OPERAND = 1e-2
    """The same in half precision."""
    SAME_WRITTEN = 1e-6
    """The share by which a rate or a range may differ, since one side has it in float32."""
    SAME_COMPUTED = 4e-3
    """The same for probabilities that a model computes. It is half of `RESOLUTION` or less."""
    NEAR = 1e-3
    """A result that is this close to torch's is taken to have had the right draws."""
    MOST_LAYOUTS = 720
    MOST_OPTIONS = 6
    """So many partners are tried for one draw."""
    MOST_ATTEMPTS = 48
    """So many pairings are tried in all."""


class Clipping:
    """What decides whether a loop's port may leave out the guard that torch adds to a clipped norm."""

    GUARD = 1e-6
    """What `clip_grad_norm_` adds to the norm before it divides by it."""
    NEGLIGIBLE = 1e-4
    """The port may leave the guard out while it is at most this share of the norm."""
    SAME_SHARE = 0.15
    """A factor this near to the guard's is put down to it, since the port may have a smaller guard."""


class Watching:
    """What decides how a loop is cut into steps."""

    LONGEST_ROUND = 32
    """`watch` waits for so many optimizer steps for the last optimizer to take its first."""
    MOST_MICRO_BATCHES = 32
    """So many calls of the port are waited for to move a weight, or twice torch's backward passes."""
    CLEARLY_NEARER = 0.1
    """A step is taken to end elsewhere than its round only if it is this much nearer to torch there."""
    SAME_STATE = 0.05
    """Arrays of an unknown state that are this near a slot of torch's are compared with it."""
    SAME_NORM = 1e-3
    """A gradient whose norm has changed by less than this share has not been clipped."""
    NORM_ROUNDINGS = 256
    """By how many epsilons the norm that a loop computes may differ from the check's."""
    SHARP = 1e-4
    """Only a loss that is known to this share of itself may differ by a factor that is not whole."""
