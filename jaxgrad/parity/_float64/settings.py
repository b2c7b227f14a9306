"""torch's global settings that a check changes for a while. This module imports torch."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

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
def portable_kernels() -> Iterator[None]:
    """Keep torch from choosing kernels that have no float64."""
    cuda = torch.backends.cuda
    with (
        _enabled("mkldnn", False),
        _enabled("cudnn", False),
        _setting(cuda.enable_math_sdp, cuda.math_sdp_enabled(), True),
        # These three choose the attention on a CPU too.
        _setting(cuda.enable_flash_sdp, cuda.flash_sdp_enabled(), False),
        _setting(cuda.enable_mem_efficient_sdp, cuda.mem_efficient_sdp_enabled(), False),
        _setting(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled(), False),
    ):
        yield


@contextlib.contextmanager
def differentiable_rnns() -> Iterator[None]:
    """cuDNN's RNN has no backward pass in eval mode, so there torch's own kernels take its place."""
    was_enabled = bool(torch.backends.cudnn.enabled)

    def enable(value: bool, module: torch.nn.Module, *_: Any) -> None:
        if isinstance(module, torch.nn.RNNBase) and not module.training:
            enable_backend("cudnn", value)

    before = register_module_forward_pre_hook(functools.partial(enable, False))
    after = register_module_forward_hook(functools.partial(enable, was_enabled))
    with undone_by(before.remove), undone_by(after.remove), _enabled("cudnn", was_enabled):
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

    def has_moved(self) -> bool:
        return not all(generator.get_state().equal(state) for generator, state in self._states)

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(state.numpy().tobytes() for _, state in self._states)).digest()

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)


def same_random_state() -> contextlib.AbstractContextManager[None]:
    return undone_by(RandomState().restore)
