"""The judge alone, on records made by hand. Each rule has a barely right and a barely wrong row."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgrad.parity._judge import numbers, rules, tolerances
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
    return side(X, dtype), Measured((X * (1 + change)).astype(dtype), rough="there is none")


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
    "within the noise": (formula(1e-4, doubt=np.full(200, 1e-5)), "ok", "formula"),
    "over the noise": (formula(1e-3, doubt=np.full(200, 1e-5)), "fault", "formula"),
    "noise that could hide 1%": (formula(1e-3, doubt=np.full(200, 1e-2)), "noise", "formula"),
    "agreement in spite of noise": (formula(0, doubt=np.full(200, 1e-2)), "ok", "formula"),
    "a fault in spite of noise": (formula(1, doubt=np.full(200, 1e-2)), "fault", "formula"),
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
    "more precise than torch": (precision(1e-2, 0), "ok", "formula"),
    "the port overflows": (precision(0, np.inf), "fault", "precision"),
    "no float64, right": (without_float64(3e-7), "ok", "value"),
    "no float64, wrong": (without_float64(2e-5), "fault", "value"),
    "no float64, half precision": (without_float64(4e-3, "bfloat16"), "noise", "value"),
    "both round across ties": (choices(2, 5), "ok", "precision"),
    "only the port does": (choices(0, 1), "noise", "precision"),
}


def watched(gap, noise=0.0, weight=0.0, inherited=0.0):
    """A step of size 1."""
    return (*(np.full(3, x) for x in (1.0, gap, noise, inherited, weight)), np.dtype("float32"))


ROWS |= {
    "watched, within the floor": (watched(5e-5), "ok", "value"),
    "watched, over the floor": (watched(5e-4), "fault", "value"),
    "watched, a rounding of the weight": (watched(1e-3, weight=1e4), "ok", "value"),
    "watched, four roundings": (watched(4e-3, weight=1e4), "fault", "value"),
    "watched, within the noise": (watched(2e-3, 1e-3), "ok", "value"),
    "watched, noise that could hide 1%": (watched(2e-2, 1e-2), "noise", "value"),
    "watched, inherited from the state": (watched([2e-3, 0, 2e-3], inherited=2e-3), "ok", "value"),
    "watched, more than is inherited": (watched([2e-3, 0, 2e-3], inherited=1e-3), "fault", "value"),
    "watched, the median inherits nothing": (watched(2e-3, inherited=2e-3), "fault", "value"),
    "watched, 1% is too much to inherit": (watched([0, 0, 1e-2], inherited=1e-2), "fault", "value"),
}


def outcome(name):
    found = (rules.judge if len(ROWS[name][0]) == 2 else rules.judge_watched)(*ROWS[name][0])
    return found.status, found.question


@pytest.mark.parametrize("name", ROWS)
def test_rows(name):
    assert outcome(name) == ROWS[name][1:]


# What acts while measuring is held by test_float64.py and test_runs.py.
@pytest.mark.parametrize("constant", [name for name in vars(tolerances) if name.isupper()])
def test_no_constant_can_be_loosened_a_hundredfold(constant, monkeypatch):
    monkeypatch.setattr(rules, constant, 100 * getattr(rules, constant))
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


def test_a_gap_is_inherited_only_where_and_as_far_as_the_state_differs():
    theirs, ours = np.float32([[4, 4, 4, 0, 0, 4], [2, 2, 3, 1, 0, np.nan]])
    state = np.float32([[1, 8, 8, 0, 0, 1], [1, 7, 1, 5, 0, 2]])
    assert numbers.carried_over(theirs, ours, state).tolist() == [0, -0.5, -1, 1, 0, 0]
