"""Noticing when Python takes a tensor's values with `tolist` or `numpy`. This module imports torch.

Those two run no operator, so a dispatch mode does not see them. A function mode would, but with one active,
torch's attention layers take other paths. So the two methods are wrapped for as long as draws are listed.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from jaxgrad.parity._pipeline import undone_by

# These stand between the reader and the method, for `np.asarray` and for `torch.compiler.disable`.
_PASSING_ON = ("torch._tensor", "torch._dynamo.eval_frame")

OnRead = Callable[[torch.Tensor, Any], Any]
"""Takes a tensor and the values that were read from it, and returns what the reader is to get."""


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_the_checks_own(caller: FrameType) -> bool:
    while _module_of(caller) in _PASSING_ON and caller.f_back is not None:
        caller = caller.f_back
    return _module_of(caller).startswith("jaxgrad.")


def _wrapped(method: Callable[..., Any], on_read: OnRead) -> Callable[..., Any]:
    @torch.compiler.disable  # A compiled function calls this after a graph break.
    @functools.wraps(method)
    def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        values = method(tensor, *args, **kwargs)
        return values if _is_the_checks_own(sys._getframe(1)) else on_read(tensor, values)

    return read


def _put_back(name: str, own_method: Callable[..., Any] | None) -> None:
    if own_method is not None:
        setattr(torch.Tensor, name, own_method)
    elif name in vars(torch.Tensor):  # It inherits the method.
        delattr(torch.Tensor, name)


@contextlib.contextmanager
def noticing_reads(on_read: OnRead) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in ("tolist", "numpy"):
            stack.enter_context(undone_by(functools.partial(_put_back, name, vars(torch.Tensor).get(name))))
            setattr(torch.Tensor, name, _wrapped(getattr(torch.Tensor, name), on_read))
        yield
