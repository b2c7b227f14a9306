"""The judge alone, on records made by hand. Each rule has a barely right and a barely wrong row."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgrad.parity._judge import elementwise, rules, tolerances
from jaxgrad.parity._judge import precision as precision_rules
from jaxgrad.parity._judge.measured import Measured
from parity_tests.helpers import normal

X = 1 + np.abs(normal(0, 200))
SIGNS = np.sign(normal(1, 200))
MASKED = np.where(np.arange(200) < 180, -1e3, X)
SATURATED = np.where(np.arange(200) < 180, 1e-20, X)


def side(exact, dtype="float32", error=0.0, **fields):
    """A side whose real result is `error` away from its float64 one."""
    value = np.asarray(exact * (1 + error * SIGNS)).astype(dtype)
    return Measured(value, exact, **{"coarsest": dtype} | fields)


def formula(change, exact=X, dtype="float32", **fields):
    return side(exact, dtype, **fields), side(exact + change, dtype)


def precision(theirs, ours, dtype="float32", **fields):
    return side(X, dtype, theirs), side(X, dtype, ours, **fields)


def without_float64(change, dtype="float32"):
    return side(X, dtype), Measured((X * (1 + change)).astype(dtype), fallback_reason="there is none")


def choices(theirs, ours):
    exact = np.zeros(200, int)
    return tuple(Measured((np.arange(200) < flips).astype(int), exact) for flips in (theirs, ours))


# name: (the two sides, the status, the question)
ROWS = {
    "within the floor": (formula(1e-6 * X), "ok", "formula"),
    "over the floor": (formula(1e-5 * X), "fault", "formula"),
    "within float64's floor": (formula(3e-9 * X, dtype="float64"), "ok", "formula"),
    "over float64's floor": (formula(5e-8 * X, dtype="float64"), "fault", "formula"),
    "half precision has the same floor": (formula(1e-5 * X, dtype="bfloat16"), "fault", "formula"),
    "within the noise": (formula(1e-4, constant_error=np.full(200, 1e-5)), "ok", "formula"),
    "over the noise": (formula(1e-3, constant_error=np.full(200, 1e-5)), "fault", "formula"),
    "noise that could hide 1%": (formula(1e-3, constant_error=np.full(200, 1e-2)), "noise", "formula"),
    "agreement in spite of noise": (formula(0, constant_error=np.full(200, 1e-2)), "ok", "formula"),
    "a fault in spite of noise": (formula(1, constant_error=np.full(200, 1e-2)), "fault", "formula"),
    "zero but for rounding": (formula(1e-12, 0 * X), "ok", "formula"),
    "not quite zero": (formula(1e-10, 0 * X), "fault", "formula"),
    "a tail that has cancelled": (formula(1e-16, SATURATED), "ok", "formula"),
    "tiny and right": (formula(1e-25, 1e-20 * X), "ok", "formula"),
    "tiny and 0.2% off": (formula(2e-23 * X, 1e-20 * X), "fault", "formula"),
    "beside a mask": (formula(1e-4 * (MASKED > 0), MASKED), "fault", "formula"),
    "NaN on one side": (formula(np.where(X > 3, np.nan, 0)), "fault", "formula"),
    "50 times torch's error": (precision(1e-6, 5e-5), "ok", "formula"),
    "200 times torch's error": (precision(1e-6, 2e-4), "fault", "precision"),
    "5 times in half precision": (precision(2e-3, 1e-2, "float16"), "ok", "formula"),
    "20 times in half precision": (precision(2e-3, 4e-2, "float16"), "fault", "precision"),
    "3 times in a coarser dtype": (precision(1e-6, 3e-6, coarsest="float16"), "ok", "formula"),
    "8 times in a coarser dtype": (precision(1e-6, 8e-6, coarsest="float16"), "fault", "precision"),
    "more precise than torch": (precision(1e-4, 0), "ok", "formula"),
    "so much so that torch's rounding may be its formula": (precision(1e-2, 0), "noise", "value"),
    "the port overflows": (precision(0, np.inf), "fault", "precision"),
    "no float64, right": (without_float64(3e-7), "ok", "value"),
    "no float64, wrong": (without_float64(2e-5), "fault", "value"),
    "no float64, half precision": (without_float64(4e-3, "bfloat16"), "noise", "value"),
    "both round across ties": (choices(2, 5), "ok", "precision"),
    "only the port does": (choices(0, 1), "noise", "precision"),
}


def strayed(their_twin, our_twin, gap=0.0):
    """The twins are these factors away from real results that are `gap` apart."""
    return (
        Measured(X.astype("float32"), X * their_twin, coarsest="float32"),
        Measured((X * (1 + gap)).astype("float32"), X * our_twin, coarsest="float32"),
    )


def few(size, ours, **fields):
    """A float32 result of half-precision arithmetic, in which torch's rounding has happened to cancel."""
    exact = X[:size]
    theirs = Measured(exact.astype("float32"), exact, coarsest="bfloat16", **fields)
    return theirs, Measured((exact * (1 + ours)).astype("float32"), exact, coarsest="bfloat16")


def flipped(count):
    """A trained tensor, of which the port has so many elements turned round."""
    signs = np.where(np.arange(200) < count, -1, 1)
    return side(X, is_trained=True), Measured((X * signs).astype("float32"), X, coarsest="float32")


def watched(gap, weight_rounding=0.0):
    """A step without twins."""
    theirs = Measured(
        X, fallback_reason="there is none", dtype="float32", weight_rounding=weight_rounding, is_trained=True
    )
    return theirs, Measured(X * (1 + gap), fallback_reason="there is none")


def beside_a_sensitive_element(gap, own=1e-8, count=1):
    ones = np.ones(200)
    return side(ones, constant_error=np.where(np.arange(200) < count, 1e-4, own)), side(ones + gap)


def noisy(count):
    """A large trained tensor, in which so many elements need noise that could hide a fault."""
    exact = np.linspace(1, 2, 4096)
    constant_error = np.where(np.arange(4096) < count, 0.01, 0)
    return Measured(exact, exact, constant_error=constant_error, is_trained=True), Measured(
        exact + constant_error, exact + constant_error
    )


ROWS |= {
    "within a heavy tail": (beside_a_sensitive_element(1.5e-4), "ok", "formula"),
    "beyond a heavy tail": (beside_a_sensitive_element(3e-4), "fault", "formula"),
    "far quieter than that tail": (beside_a_sensitive_element(1.5e-4, own=2e-11), "fault", "formula"),
    "as quiet, where that noise is common": (beside_a_sensitive_element(1.5e-4, 2e-11, 3), "ok", "formula"),
    "a few tiny gradients in a large tensor": (noisy(32), "ok", "formula"),
    "more than a few tiny gradients": (noisy(33), "noise", "formula"),
    "torch's twin is another function": (strayed(1.1, 1), "ok", "value"),
    "the port's twin is": (strayed(1, 1.1), "ok", "value"),
    "a twin has strayed, and the real results differ a little": (strayed(1.1, 1, 1e-4), "fault", "value"),
    "a twin has strayed, and they differ a lot": (strayed(1.1, 1, 0.05), "fault", "formula"),
    "both lose digits alike, and the formula differs": (strayed(1.1, 1.1001), "fault", "formula"),
    "a twin has barely strayed": (strayed(1.0001, 1), "ok", "value"),
    "torch rounds on purpose, and the port does not": (strayed(1.001, 1.001, 0.001), "noise", "value"),
    "one element, a rounding off": (few(1, 1e-2), "ok", "formula"),
    "one element, many roundings off": (few(1, 1e-1), "fault", "precision"),
    "one element that could have been that far off": (few(1, 1e-1, error=X[:1] / 50), "ok", "formula"),
    "many elements, a rounding off": (few(200, 1e-2), "fault", "precision"),
    "a few flips in a step": (flipped(8), "ok", "formula"),
    "more than a few": (flipped(9), "fault", "precision"),
    "watched, within rounding": (watched(3e-6), "ok", "value"),
    "watched, a rounding of the weight": (watched(1e-3, weight_rounding=1e-3), "ok", "value"),
    "watched, ten roundings": (watched(1e-2, weight_rounding=1e-3), "noise", "value"),
    "watched, all a little off": (watched(1e-3), "noise", "value"),
    "watched, a few far off": (watched(np.arange(200) < 10), "noise", "value"),
    "watched, all far off": (watched(0.1), "fault", "value"),
}


def outcome(name):
    found = rules.judge(*ROWS[name][0])
    return found.status, found.question


@pytest.mark.parametrize("name", ROWS)
def test_rows(name):
    assert outcome(name) == ROWS[name][1:]


# What acts while measuring, and AMPLIFIED, are held by test_float64.py and test_runs.py.
@pytest.mark.parametrize(
    "constant", [name for name in vars(tolerances) if name.isupper() and name != "AMPLIFIED"]
)
def test_no_constant_can_be_loosened_a_hundredfold(constant, monkeypatch):
    for module in (rules, elementwise, precision_rules):
        monkeypatch.setattr(module, constant, 100 * getattr(tolerances, constant), raising=False)
    assert any(outcome(name) != row[1:] for name, row in ROWS.items())


@given(st.integers(0, 2**19), st.integers(-100, 100), st.floats(0, 0.99))
def test_one_element_that_is_1_percent_off_fails_at_any_scale_and_beside_any_mask(index, power, masked):
    exact = (1 + np.arange(2**19 + 1) % 7) * 2.0**power
    exact[np.random.default_rng(index).random(exact.size) < masked] = -1e38
    exact[index] = 3 * 2.0**power
    other = exact.copy()
    other[index] *= 1.01
    found = rules.judge(*(Measured(x.astype("float32"), x, unit=2.0**power) for x in (exact, other)))
    assert (found.status, found.index, found.count) == ("fault", index, 1)
