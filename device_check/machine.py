"""Noticing a GPU that a framework does not use, so that a run on the CPU is not taken for one on the GPU."""

import shutil
import subprocess


def has_nvidia_gpu() -> bool:
    """Ask the driver, as the Makefile does."""
    if shutil.which("nvidia-smi") is None:
        return False
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=False)
    return any(line.startswith("GPU") for line in listing.stdout.splitlines())


def unused_gpu(frameworks: list[str]) -> str:
    return (
        f"THIS MACHINE'S GPU IS NOT USED by {' or '.join(frameworks)}. That takes a CUDA build, a driver "
        "that is new enough for it (580 for CUDA 13), and no `CUDA_VISIBLE_DEVICES` or `JAX_PLATFORMS` that "
        "hides it."
    )
