"""What an accelerator does to a program's numbers, done on the CPU. Each is a context manager.

They follow the sources of torch and of XLA, and have not been compared with any real device.
"""

import contextlib
from unittest import mock

import jax
import numpy as np
import torch
from jax._src.interpreters import mlir
from torch.utils._python_dispatch import TorchDispatchMode

MANTISSA_BITS = {"gpu": 10, "tpu": 7}


@contextlib.contextmanager
def lowering(primitive, wrap):
    """Compile `primitive` with `wrap(its own rule)`."""
    rules = mlir._platform_specific_lowerings["cpu"]
    own = rules.get(primitive) or mlir._lowerings[primitive]
    jax.clear_caches()
    with mock.patch.dict(rules):
        mlir.register_lowering(primitive, wrap(own.rule), platform="cpu")
        yield
    jax.clear_caches()


def is_on_the_accelerator():
    """A program that is sent to the host has a default device."""
    return jax.config.jax_default_device is None


def cut(operand, bits):
    return mlir.hlo.reduce_precision(operand, mlir.i32_attr(8), mlir.i32_attr(bits))


@contextlib.contextmanager
def jax_on(backend):
    """A float32 product or convolution cuts its operands, unless it asks for the highest precision."""

    def coarse(rule):
        def lower(context, a, b, **params):
            is_float32 = context.avals_in[0].dtype == np.float32
            if is_float32 and "HIGHEST" not in str(params["precision"]) and is_on_the_accelerator():
                a, b = cut(a, MANTISSA_BITS[backend]), cut(b, MANTISSA_BITS[backend])
            return rule(context, a, b, **params)

        return lower

    with (
        mock.patch("jax.default_backend", return_value=backend),
        lowering(jax.lax.dot_general_p, coarse),
        lowering(jax.lax.conv_general_dilated_p, coarse),
    ):
        yield


def tf32(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class TorchTf32(TorchDispatchMode):
    """Wherever torch's flags allow TF32 on CUDA, a float32 product or convolution rounds its operands."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, cudnn = func.overloadpacket.__name__, torch.backends.cudnn
        factors = {"convolution": (0, 1), "convolution_backward": (0, 1, 2), "mm": (0, 1), "addmm": (1, 2)}
        flags = cudnn.conv if "convolution" in name and cudnn.enabled else torch.backends.cuda.matmul
        if name in factors and args[0].dtype == torch.float32 and flags.fp32_precision == "tf32":
            args = [tf32(x) if i in factors[name] else x for i, x in enumerate(args)]
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def cpu_kernels(**kernels):
    """Give some of CUDA's operators a kernel for the CPU."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU")
        yield


def cudnn_rnn():
    """Its operators only take a tanh, with dropout from a state of their own.

    As in cuDNN, the backward pass reads a workspace whose size depends on the dtype.
    """
    state = np.random.default_rng(0)

    def forward(x, weights, stride, buffer, hx, cx, mode, size, projection, layers, first, dropout, *_):
        mask = torch.from_numpy(state.random(x.shape) >= dropout).to(x.dtype) / (1 - dropout)
        slopes = mask / x.cosh() ** 2
        return x.tanh() * mask, hx.clone(), x.new_zeros(0), slopes.view(torch.uint8), x.new_zeros(1)

    def backward(x, weights, stride, buffer, hx, cx, output, grad, *rest):
        workspace = rest[-2]
        if workspace.nbytes != x.nbytes:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        return grad * workspace.view(x.dtype), torch.zeros_like(hx), x.new_zeros(0), []

    return cpu_kernels(_cudnn_rnn=forward, _cudnn_rnn_backward=backward)


def call_cudnn_rnn(x, dropout):
    options = (2, x.shape[-1], 0, 2, False, dropout, True, False, [], None)
    return torch.ops.aten._cudnn_rnn(x, [], 4, None, x.new_zeros(1), None, *options)[0]


def fused_attention():
    """The memory-efficient kernel draws its dropout inside. Only its forward pass is here."""

    def forward(query, key, value, bias, needs_sums, dropout_p=0.0, is_causal=False, *, scale=None):
        weights = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1)
        weights = weights * (torch.rand_like(weights) >= dropout_p) / (1 - dropout_p)
        return weights @ value, query.new_zeros(0), torch.tensor(0), torch.tensor(0)

    return cpu_kernels(_scaled_dot_product_efficient_attention=forward)


def call_attention(x, dropout):
    """Choose the kernel as torch does on CUDA."""
    if torch.backends.cuda.mem_efficient_sdp_enabled():
        return torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, False, dropout)[0]
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout)
