"""Timing several sides in turn, so that a machine's drifting speed cancels in their ratios."""

import concurrent.futures
import dataclasses
import multiprocessing
import pathlib
import re
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from jaxgrad.parity._memory import Sizes


@dataclasses.dataclass
class Side:
    """`run` takes one step and waits for it."""

    run: Callable[[], object]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None


def interleave(sides: dict[str, Side], rounds: int, burst_seconds: float = 0.1) -> dict[str, np.ndarray]:
    """Each side's median seconds per step in each round. The order is shuffled from round to round."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    rng = np.random.default_rng(0)
    for _ in range(rounds + 1):
        for name in rng.permutation(list(sides)):
            time.sleep(0.02)  # The last side's worker threads spin for a while.
            sides[name].run()
            burst: list[float] = []
            while sum(burst) < burst_seconds:
                start = time.perf_counter()
                sides[name].run()
                burst.append(time.perf_counter() - start)
            times[name].append(float(np.median(burst)))
    return {name: np.array(values[1:]) for name, values in times.items()}  # The first round is warm-up.


def ratio(times: dict[str, np.ndarray], name: str, to: str) -> str:
    """The median over the rounds, and in brackets the quartiles."""
    if to not in times or name == to:
        return ""
    low, median, high = np.percentile(times[name] / times[to], [25, 50, 75])
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def in_new_process(fn: Callable[..., Any], *arguments: Any) -> Any:
    """For measuring memory, which an allocator keeps from earlier work."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *arguments).result()


def peak_growth(fn: Callable[[], object]) -> int:
    """By how many bytes the resident memory rises at most while `fn` runs. Linux only.

    The checks are told that no memory is to spare, so that they keep as little in it as they can.
    """

    def kilobytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0])

    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before = kilobytes("VmRSS")
    with mock.patch.object(Sizes, "working_room", Sizes.least_room):
        fn()
    return 1024 * (kilobytes("VmHWM") - before)


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |", flush=True)
