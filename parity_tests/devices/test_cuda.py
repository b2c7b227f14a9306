"""The checks with CUDA's kernels, errors, generators and graphs, all of them simulated."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx

from jaxgrad import optim, parity, port
from parity_tests.devices import simulations
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (1, 1, 4, 8), "float32")
KEY = jax.random.key(0)


def linear():
    mapping = port.match(torch.nn.Linear(8, 8), nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    mapping.copy_weights()
    return mapping


def sgd(mapping):
    return nnx.Optimizer(mapping.flax_model, optim.sgd(0.1), wrt=nnx.Param)


def one_step(torch_loss, flax_loss):
    """Return the report on a watched step of a linear layer."""
    mapping = linear()
    model = mapping.torch_model
    with parity.watch(model, steps=1) as run:
        torch_loss(model, torch.tensor(X)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    def step(net, optimizer, batch):
        optimizer.update(net, nnx.grad(flax_loss)(net, *batch))

    return parity.check_run(run, mapping, sgd(mapping), step, [(X, KEY)])


# Kernels that draw inside


def attention(x, key, keep=0.75):
    weights = jax.nn.softmax(x @ x.mT / 8**0.5)
    return weights * jax.random.bernoulli(key, keep, weights.shape) / keep @ x


def loss_with_attention(model, x):
    return model(simulations.call_attention(x, 0.25)).square().mean()


def ported_loss_with_attention(net, x, key=KEY):
    return jnp.mean(net(attention(x, key)) ** 2)


def test_the_checks_see_attentions_dropout():
    mapping = linear()
    theirs = torch.optim.SGD(mapping.torch_model.parameters(), 0.1)
    with simulations.fused_attention():
        recording = parity.record(lambda x: simulations.call_attention(x, 0.25), X, KEY, order=0)
        losses = loss_with_attention, ported_loss_with_attention
        parity.check_training(mapping, theirs, sgd(mapping), *losses, [X]).assert_ok()
    parity.replay(recording, attention).assert_ok()
    assert parity.replay(recording, lambda x, key: attention(x, key, 0.7)).verdict == "fail"
    assert torch.backends.cuda.mem_efficient_sdp_enabled()


def test_a_watched_fused_attention_names_the_setting_and_that_settles_it():
    with simulations.fused_attention():
        report = one_step(loss_with_attention, ported_loss_with_attention)
        assert report.verdict == "inconclusive" and "SDPBackend.MATH" in report.unresolved[0].detail
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            one_step(loss_with_attention, ported_loss_with_attention).assert_ok()


def with_cudnns_rnn(dropout, factor=1.0):
    def flax_loss(net, x, key):
        mask = jax.random.bernoulli(key, 1 - dropout, x.shape) / (1 - dropout) if dropout else 1
        return factor * jnp.sum(jnp.tanh(net(x)) * mask)

    with simulations.cudnn_rnn():
        return one_step(lambda model, x: simulations.call_cudnn_rnn(model(x), dropout).sum(), flax_loss)


def test_a_watched_cudnn_rnn_has_a_float64_run_with_a_workspace_of_its_own():
    report = with_cudnns_rnn(0.0)
    assert report.ok and {finding.question for finding in report.findings} == {"formula"}
    assert with_cudnns_rnn(0.0, factor=1.0001).verdict == "fail"


def test_a_watched_cudnn_rnn_with_dropout_names_the_setting():
    report = with_cudnns_rnn(0.5)
    assert report.verdict == "inconclusive" and "cudnn.enabled = False" in report.unresolved[0].detail


# Errors

NO_HANDLE = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
ERRORS = {
    "cuBLAS has no memory": (RuntimeError(NO_HANDLE), MemoryError),
    "CUDA has no memory": (torch.AcceleratorError("CUDA error: out of memory"), MemoryError),
    "torch has no memory": (torch.OutOfMemoryError("Tried to allocate 2 GiB"), torch.OutOfMemoryError),
    "cuDNN fails": (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), RuntimeError),
    "cuDNN has no kernel": (RuntimeError("GET was unable to find an engine to execute"), RuntimeError),
    "cuFFT fails": (RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR"), RuntimeError),
    "another accelerator fails": (torch.AcceleratorError("lost"), torch.AcceleratorError),
}


def failing_backward(y, error):
    def fail(grad):
        raise error

    if y.requires_grad:
        y.register_hook(fail)
    return y


@pytest.mark.parametrize("check", ["function", "model"])
@pytest.mark.parametrize(("error", "raised"), ERRORS.values(), ids=ERRORS)
def test_a_devices_error_in_the_backward_pass_is_raised_and_names_jaxs_share(error, raised, check):
    with pytest.raises(raised, match="XLA_PYTHON_CLIENT_PREALLOCATE"):
        if check == "function":
            parity.check(lambda x: failing_backward(x.sin(), error), jnp.sin, X)
        else:
            parity.check_model(linear(), X, torch_fn=lambda model, x: failing_backward(model(x), error))


def test_a_devices_error_at_a_probe_is_raised():
    def picky(x):
        if x.abs().max() > 10:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        return x.sin()

    with pytest.raises(torch.AcceleratorError):
        parity.record(picky, X, probes=True, order=0)


def test_jax_running_out_of_a_gpus_memory_names_its_share(monkeypatch):
    def hungry(x):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2GiB")

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(MemoryError, match="XLA_PYTHON_CLIENT_PREALLOCATE"):
        parity.check(torch.sin, hungry, X, order=0)


def test_a_model_of_which_torch_takes_no_gradient_passes_only_as_a_forward_pass():
    def torch_fn(model, x):
        return failing_backward(model(x), RuntimeError("for inference only"))

    options = {"torch_fn": torch_fn, "modes": ("eval",)}
    report = parity.check_model(linear(), X, **options)
    assert report.verdict == "inconclusive" and "order=0" in report.unresolved[0].detail
    parity.check_model(linear(), X, order=0, **options).assert_ok()


# Generators and graphs


def test_a_generator_that_starts_during_a_check_is_put_back(monkeypatch):
    generator = torch.Generator().manual_seed(7)

    def starts_cuda(x):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
        generator.set_state(moved_on)
        return x.sin()

    fresh = generator.get_state()
    torch.rand(3, generator=generator)
    moved_on = generator.get_state()
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    parity.record(starts_cuda, X, order=0)
    assert generator.get_state().equal(fresh)


class Capture(torch.utils._python_dispatch.TorchDispatchMode):
    """While a graph is captured, nothing may be read on the host."""

    is_on = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        dtypes = [x.dtype for x in args if torch.is_tensor(x)]
        if self.is_on and (func is torch.ops.aten._local_scalar_dense.default or torch.float64 in dtypes):
            raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")
        return func(*args, **kwargs or {})

    @contextlib.contextmanager
    def graph(self):
        self.is_on = True
        yield
        self.is_on = False


def test_watch_keeps_the_steps_before_a_capture_and_leaves_that_alone(monkeypatch):
    mapping, capture = linear(), Capture()
    model = mapping.torch_model
    theirs = torch.optim.SGD(model.parameters(), 0.1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capture.is_on)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    with capture, parity.watch(model, steps=3) as run:
        for context in (contextlib.nullcontext(), capture.graph()):
            with context:
                theirs.zero_grad()
                model(torch.tensor(X)).sum().backward()
                theirs.step()

    def step(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: net(x).sum())(net))

    report = parity.check_run(run, mapping, sgd(mapping), step, [X])
    assert report.ok and any("CUDA graph" in line for line in report.unchecked)
