"""Check jaxgrad on JAX's default device against torch, time its optimizers, and write one report."""

import argparse
import importlib.metadata
import importlib.util
import os
import pathlib
import platform
import sys
import time
import traceback
from collections.abc import Iterator

# By default JAX takes three quarters of a GPU's memory when it starts, and torch has to share it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from device_check.machine import has_nvidia_gpu, unused_gpu
from device_check.outcomes import Check, Skipped

PACKAGES = ("jax", "jaxlib", "optax", "flax", "torch", "numpy")


def _has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _header() -> list[str]:
    import jax

    versions = [f"{name} {importlib.metadata.version(name)}" for name in PACKAGES if _has(name)]
    lines = [
        f"- JAX runs on {jax.default_backend()}: {jax.devices()[0].device_kind}, 1 of {jax.device_count()}.",
        f"- The host has {os.cpu_count()} {platform.machine()} cores and Python {platform.python_version()}.",
        f"- Versions: {', '.join(versions)}.",
        f"- XLA_FLAGS: {os.environ.get('XLA_FLAGS') or 'none'}.",
    ]
    without_gpu = [] if jax.default_backend() == "gpu" else ["JAX"]
    if _has("torch"):
        from device_check.against_torch import DEVICE, describe_torch

        lines.insert(1, f"- {describe_torch()}")
        if DEVICE == "cpu":
            without_gpu.append("torch")
    if without_gpu and has_nvidia_gpu():
        lines.insert(0, f"- {unused_gpu(without_gpu)}")
    return lines


def _checks() -> Iterator[Check]:
    from device_check import alone

    yield from alone.checks()
    if _has("torch"):
        from device_check import against_torch

        yield from against_torch.checks()


def _outcome(check: Check, deadline: float) -> tuple[str, str]:
    if time.monotonic() > deadline:
        return "skipped", "the time ran out"
    try:
        check.run()
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception:
        return "failed", traceback.format_exc(limit=-2)
    return "passed", ""


def _run_checks(deadline: float) -> tuple[list[str], bool]:
    """The lines of the report, and whether any check failed."""
    counts: dict[str, dict[str, int]] = {}
    skipped: dict[str, list[str]] = {}
    failures = []
    for check in _checks():
        status, detail = _outcome(check, deadline)
        counts.setdefault(check.part, dict.fromkeys(("passed", "failed", "skipped"), 0))[status] += 1
        print(f"{status}: {check.part}, {check.name}", file=sys.stderr, flush=True)
        if status == "skipped":
            skipped.setdefault(detail, []).append(f"{check.part} ({check.name})")
        elif status == "failed":
            failures += ["", f"### Failed: {check.part}, {check.name}", "", "```", detail.rstrip(), "```"]
    lines = ["| Part | Passed | Failed | Skipped |", "|---|---|---|---|"]
    lines += [f"| {part} | {' | '.join(map(str, row.values()))} |" for part, row in counts.items()]
    lines += [f"\nSkipped, since {reason}: {', '.join(names)}." for reason, names in skipped.items()]
    if not _has("torch"):
        lines.append(
            "\nSkipped, since torch is not installed: every comparison with it, the port and the checks."
        )
    return lines + failures, bool(failures)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m device_check", description=__doc__)
    parser.add_argument(
        "--output", type=pathlib.Path, default="device-report.md", help="where the report goes"
    )
    parser.add_argument("--minutes", type=float, default=7, help="start nothing new after so long")
    args = parser.parse_args()
    if missing := [name for name in ("jax", "optax") if not _has(name)]:
        parser.error(f"{sys.executable} has no {' and no '.join(missing)}: use a Python that runs jaxgrad")
    if not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    from device_check import speed

    start, seconds = time.monotonic(), 60 * args.minutes
    header = _header()
    checks, has_failed = _run_checks(start + 0.75 * seconds)
    try:
        timings = speed.report(start + seconds)
    except Exception:  # The checks' results are still worth having.
        timings, has_failed = ["Failed:", "", "```", traceback.format_exc(limit=-2).rstrip(), "```"], True
    verdict = (
        f"- {'Something FAILED' if has_failed else 'Nothing failed'}, in {time.monotonic() - start:.0f} s."
    )
    parts = [["# jaxgrad device check"], [*header, verdict], ["## Checks"], checks, ["## Speed"], timings]
    report = "\n\n".join("\n".join(part) for part in parts) + "\n"
    print(report)
    args.output.write_text(report, encoding="utf-8")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
