"""A second torch device, whose memory is the host's. Importing this module registers it as "second".

It is like a GPU in what trips up code that has only seen a CPU. Its tensors have no `.numpy()`, and do not
mix with the CPU's. Autograd runs its backward passes in another thread, dropout is `native_dropout`, and the
optimizers take their foreach paths. It has no cuDNN and no sparse tensors, and uses the CPU's generator.

Each operator runs its CPU kernel on aliases of the same memory. torch cannot forget a device, and takes this
one for the machine's accelerator, so import this only in a process of its own.
"""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU = torch.device("cpu")
CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)


class Backend:
    """What torch finds under `torch.second`."""

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, index):
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def manual_seed_all(self, seed):
        """`torch.manual_seed` has seeded the CPU's generator already."""

    def _is_in_bad_fork(self):
        return False


_setup_privateuseone_for_python_backend("second", Backend())
DEVICE = torch.device("second", 0)


def _view_of(tensor, storage, like):
    """Make `tensor` a view of `storage`, laid out as `like` is."""
    layout = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def device_storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host_memory = memory
    return storage


def on_device(host, tensor=None):
    """Return a tensor of this device that takes over the memory of a CPU tensor."""
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _view_of(tensor, device_storage(host.untyped_storage()), host)


def on_host(tensor):
    """Return a CPU tensor on the same memory."""
    if tensor.is_cpu:
        return tensor
    memory = getattr(tensor.untyped_storage(), "host_memory", torch.UntypedStorage())
    return _view_of(torch.empty(0, dtype=tensor.dtype, device=CPU), memory, tensor)


def run_on_host(operator, *args, **kwargs):
    """Run the CPU's kernel. It writes to the device's own memory, so in-place operators just work."""
    tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    hosts = {id(x): on_host(x) for x in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda x: hosts[id(x)], (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = CPU
    results = operator(*args, **kwargs)
    originals = {id(hosts[id(x)]): x for x in tensors}

    def returned(host):
        original = originals.get(id(host))
        if original is None:
            return on_device(host)
        is_resized = (host.shape, host.data_ptr()) != (original.shape, original.data_ptr())
        return on_device(host, original) if is_resized else original

    return tree_map_only(torch.Tensor, returned, results)


def run_unless_mixed(operator, *args, **kwargs):
    """As on a GPU, only a single number or an index may come from the CPU."""
    is_indexing = "index" in operator.name()
    for x in tree_leaves((args, kwargs)):
        if torch.is_tensor(x) and x.is_cpu and x.ndim and (x.is_floating_point() or not is_indexing):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator.name()}")
    return run_on_host(operator, *args, **kwargs)


def copy_from(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


def set_storage(tensor, storage):
    size = storage.nbytes() // tensor.itemsize
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, 0, [size], [1])


def convolution_backward(grad, x, weight, *options):
    return run_unless_mixed(aten.convolution_backward.default, grad, x, weight, [grad.shape[1]], *options)


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    """torch calls a fused cell on any accelerator. Its second result would be for its backward pass."""
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (input_reset, input_update, input_new), (reset, update, new) = (
        input_gates.chunk(3, 1),
        hidden_gates.chunk(3, 1),
    )
    new = (input_new + (input_reset + reset).sigmoid() * new).tanh()
    return new.lerp(hidden, (input_update + update).sigmoid()), hidden.new_empty(0)


def clone_storage(storage):
    """A device that is registered from Python has no allocator, which torch's own method would call."""
    if storage.device != DEVICE:
        return torch.UntypedStorage(storage.nbytes(), device=storage.device).copy_(storage)
    return device_storage(storage.host_memory.clone())


torch.UntypedStorage.clone = clone_storage

fallbacks = torch.library.Library("_", "IMPL")
fallbacks.fallback(run_unless_mixed, "PrivateUse1")

kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
differentiated = torch.library.Library("aten", "IMPL", "AutogradPrivateUse1")
kernels.impl("_copy_from", copy_from)
kernels.impl("set_.source_Storage", set_storage)
kernels.impl("convolution_overrideable", functools.partial(run_unless_mixed, aten.convolution.default))
kernels.impl("convolution_backward_overrideable", convolution_backward)
differentiated.impl("_thnn_fused_gru_cell", gru_cell)
# These only rearrange a tensor's sizes and strides, which the CPU's kernels do for any device.
for view in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
):
    kernels.impl(view, functools.partial(view.redispatch, CPU_KERNEL))
