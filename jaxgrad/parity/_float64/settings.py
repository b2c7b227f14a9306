"""torch's global settings that a check changes for a while. This module imports torch."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jaxgrad._bridge.torch_internals import enable_backend
from jaxgrad.parity._pipeline import undone_by


@contextlib.contextmanager
def _setting(write: Callable[[Any], object], old: Any, new: Any) -> Iterator[None]:
    with undone_by(lambda: write(old)):
        write(new)
        yield


def _enabled(name: str, value: bool) -> contextlib.AbstractContextManager[None]:
    return _setting(functools.partial(enable_backend, name), getattr(torch.backends, name).enabled, value)


def default_dtype(dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
    return _setting(torch.set_default_dtype, torch.get_default_dtype(), dtype)


def grad_mode(is_enabled: bool) -> contextlib.AbstractContextManager[None]:
    return _setting(torch.set_grad_enabled, torch.is_grad_enabled(), is_enabled)


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Make torch compute on a GPU as it does on a CPU, without cuDNN and without fused attention.

    cuDNN uses TF32 by default, and its RNN has no backward pass in eval mode. That RNN and the fused
    attentions draw their dropout inside, where it cannot be seen. cuDNN is turned off as a whole, since torch
    has no way to put its TF32 flags back exactly as they were.
    """
    cuda = torch.backends.cuda
    with (
        _enabled("cudnn", False),
        _setting(cuda.enable_math_sdp, cuda.math_sdp_enabled(), True),
        # These three choose the attention on a CPU too.
        _setting(cuda.enable_flash_sdp, cuda.flash_sdp_enabled(), False),
        _setting(cuda.enable_mem_efficient_sdp, cuda.mem_efficient_sdp_enabled(), False),
        _setting(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled(), False),
    ):
        yield


@contextlib.contextmanager
def float64_kernels() -> Iterator[None]:
    """Keep torch from choosing kernels that have no float64."""
    with plain_kernels(), _enabled("mkldnn", False):
        yield


def generators() -> list[torch.Generator]:
    # Asking for a GPU's generator would start CUDA in a process that does not use it.
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus]


class RandomState:
    """That of the CPU's generator, of every GPU's, and of one that an operation was given."""

    def __init__(self, given: torch.Generator | None = None) -> None:
        chosen = generators() if given is None else [given]
        self._states = [(generator, generator.get_state()) for generator in chosen]
        self._is_global = given is None

    def has_moved(self) -> bool:
        return not all(generator.get_state().equal(state) for generator, state in self._states)

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(state.numpy().tobytes() for _, state in self._states)).digest()

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)
        if self._is_global:
            # If CUDA has started since, its generators go back to where they started.
            for generator in generators()[len(self._states) :]:
                generator.manual_seed(generator.initial_seed())


def same_random_state() -> contextlib.AbstractContextManager[None]:
    return undone_by(RandomState().restore)
