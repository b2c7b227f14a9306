"""Previews of transformers' and timm's optimizers."""

import pytest
import timm.optim
import torch
import transformers

import torch_ref
from parity_tests.helpers import assert_equal
from parity_tests.lookahead.previews import check_derivative, check_value, taken

OPTIMIZERS = {
    "transformers' Adafactor": transformers.Adafactor,
    "transformers' Adafactor at a rate": lambda params: transformers.Adafactor(
        params, 0.1, beta1=0.9, weight_decay=0.1, relative_step=False
    ),
} | {
    name: lambda params, name=name: timm.optim.create_optimizer_v2(params, name, 0.1, 0.05)
    for name in [
        "adabelief",
        "adafactor",
        "adamp",
        "adan",
        "adopt",
        "cadamw",
        "lamb",
        "laprop",
        "lars",
        "lion",
        "lookahead_adam",
        "madgrad",
        "mars",
        "nadamw",
        "novograd",
        "rmsproptf",
        "sgdp",
        "sgdw",
    ]
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_value_and_derivative(name):
    check_value(OPTIMIZERS[name])
    # NovoGrad keeps a norm in float32, whose rounding a difference over 1e-6 would measure instead.
    check_derivative(OPTIMIZERS[name], **{"size": 1e-2, "tolerance": 1e-4} if name == "novograd" else {})


def test_an_optimizer_that_calls_autograd():
    p = torch.linspace(1, 2, 6).reshape(2, 3).requires_grad_()
    optimizer = timm.optim.Adahessian([p])
    (p.grad,) = torch.autograd.grad(p.pow(4).sum(), p, create_graph=True)
    preview = torch_ref.calc_delta_theta(optimizer, False)
    with pytest.raises(NotImplementedError, match="calls autograd"):
        torch_ref.calc_delta_theta(optimizer, False, detach_dt=False)
    assert_equal(preview, taken(optimizer, [p]))
