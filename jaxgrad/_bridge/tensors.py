"""Reaching torch, which is optional, and moving arrays to and from it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

if TYPE_CHECKING:
    import torch


def require(module: str = "torch") -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"this needs {package}: install jaxgrad with its [torch] extra, or run `pip install {package}`",
            name=package,
        ) from error


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def dtype_of(tensor: torch.Tensor) -> np.dtype:
    return numpy_dtype(tensor.dtype)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's values in its own dtype, bfloat16 too. The result may share its memory."""
    tensor = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
    dtype = dtype_of(tensor)
    if dtype.isbuiltin == 1:
        return tensor.numpy(force=True)  # Also for a gradient of zeros that has no memory.
    # torch hands over only NumPy's own dtypes, so the others cross as integers of their width.
    return tensor.view(getattr(require(), f"int{8 * dtype.itemsize}")).numpy().view(dtype)


def shared_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor on the array's own memory."""
    torch = require()
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))


def to_tensor(array: ArrayLike) -> torch.Tensor:
    """A tensor with memory of its own."""
    return shared_tensor(np.array(array, order="C"))


def named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, tied ones under each of their names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict((*parameters, *model.named_buffers(remove_duplicate=False)))
