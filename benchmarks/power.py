"""How often `parity.check` errs on right and wrong ports, beside `torch.testing.assert_close`.

It exits with 1 if a wrong port passes, a right one fails, or over 5% of the verdicts are inconclusive.
"""

import argparse
import collections
import concurrent.futures
import multiprocessing
import sys
import tempfile
from typing import NamedTuple

import jax
import torch

from benchmarks.ports import ALL, ROWS, Draw
from jaxgrad import parity
from jaxgrad._bridge.tensors import to_tensor


class Outcome(NamedTuple):
    row: str
    dtype: str
    seed: int
    is_right: bool
    verdict: str
    is_close: bool
    report: str


def is_close(reference: parity.Recording, port: parity.Recording) -> bool:
    """torch's own test at its defaults, on the same values and gradients, with the probes where there are
    any.
    """
    ours = {entry[:2]: entry.value for entry in port.entries}
    for entry in reference.entries:
        if "large" in entry.what or "small" in entry.what:  # Its absolute tolerance is meant for size 1.
            continue
        try:
            actual, expected = to_tensor(ours[entry[:2]]), to_tensor(entry.value)
            torch.testing.assert_close(
                actual, expected, equal_nan=True, check_dtype=actual.is_floating_point()
            )
        except (AssertionError, KeyError):
            return False
    return True


def run_row(index: int, seeds: int) -> list[Outcome]:
    row, outcomes = ROWS[index], []
    with tempfile.TemporaryDirectory() as folder:
        for dtype in row.dtypes:
            for seed in range(seeds):
                recording = parity.record(
                    row.torch_fn, *row.inputs(Draw(seed, dtype)), probes=row.probes, seed=seed
                )
                recording.traces.clear()  # Only the verdicts count here. `lines.py` counts the lines.
                for is_right, port in ((True, row.right), (False, row.wrong)):
                    report = parity.replay(recording, port, save=f"{folder}/port.zip")
                    close = is_close(recording, parity.load(f"{folder}/port.zip"))
                    outcomes.append(
                        Outcome(row.name, dtype, seed, is_right, report.verdict, close, str(report))
                    )
    jax.clear_caches()
    return outcomes


def start_worker(cache: str) -> None:
    """The seeds share their compiled programs."""
    torch.set_num_threads(1)
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def tally(outcomes: list[Outcome]) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    for found in outcomes:
        counts["right" if found.is_right else "wrong"] += 1
        counts["missed"] += not found.is_right and found.verdict == "pass"
        counts["false alarms"] += found.is_right and found.verdict == "fail"
        counts["inconclusive"] += found.verdict == "inconclusive"
        counts["assert_close missed"] += not found.is_right and found.is_close
        counts["assert_close false alarms"] += found.is_right and not found.is_close
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the rows whose name has this in it")
    parser.add_argument("--sample", action="store_true", help="run every other row")
    args = parser.parse_args()
    chosen = [i for i, row in enumerate(ROWS) if args.only in row.name][:: 2 if args.sample else 1]
    with tempfile.TemporaryDirectory() as cache:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(2, context, start_worker, (cache,)) as pool:
            outcomes = [
                found for row in pool.map(run_row, chosen, [args.seeds] * len(chosen)) for found in row
            ]
    for found in outcomes:
        if found.verdict != ("pass" if found.is_right else "fail"):
            print(f"{found.row} ({'right' if found.is_right else 'wrong'}, {found.dtype}, seed {found.seed})")
            print(found.report)
    columns = (
        "right",
        "wrong",
        "missed",
        "false alarms",
        "inconclusive",
        "assert_close missed",
        "assert_close false alarms",
    )
    print("| dtype |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for dtype in (*ALL, "all"):
        counts = tally([found for found in outcomes if dtype in (found.dtype, "all")])
        print(f"| {dtype} |", " | ".join(str(counts[column]) for column in columns), "|")
    return int(counts["missed"] + counts["false alarms"] > 0 or counts["inconclusive"] > 0.05 * len(outcomes))


if __name__ == "__main__":
    sys.exit(main())
