"""How long a verdict takes, in CPU time, as ratios to the plain work on the same model.

`resnet` needs timm, and `whisper` needs the Flax models of transformers 4.57. Both download a pretrained
model.
"""

import argparse
import inspect
import pathlib
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx

from benchmarks.timing import print_table
from jaxgrad import parity, port


def cpu_seconds(fn: Callable[[], object]) -> float:
    start = time.process_time()
    jax.block_until_ready(fn())
    return time.process_time() - start


def _row(name: str, seconds: float, baseline: float) -> list[str]:
    return [name, f"{seconds:.1f}", f"{baseline:.1f}", f"{seconds / baseline:.1f}"]


def _assert_fails_with_a_line(report: parity.Report) -> None:
    assert report.verdict == "fail" and len(report.failures) == 1 and report.failures[0].jax_at, report


def resnet(is_wrong: bool) -> list[list[str]]:
    """Each kind of check needs a process of its own, so that it finds nothing compiled."""
    import timm

    from examples.flax_resnet import ResNet18

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    mapping = port.match(model, ResNet18(nnx.Rngs(0)))
    net = mapping.copy_weights()
    x = np.random.default_rng(0).standard_normal((4, 3, 64, 64), np.float32)
    gradient = nnx.jit(nnx.grad(lambda net, x: net(x).sum()))
    baseline = cpu_seconds(lambda: gradient(nnx.clone(net), np.moveaxis(x, 1, -1)))
    if is_wrong:
        model.maxpool = torch.nn.MaxPool2d(3, 2, ceil_mode=True)  # It pads on one side only.
        seconds = cpu_seconds(lambda: _assert_fails_with_a_line(parity.check_model(mapping, x)))
        return [_row("ResNet-18, a forward fault with its line", seconds, baseline)]
    return [
        _row(name, cpu_seconds(lambda: parity.check_model(mapping, x).assert_ok()), baseline)
        for name in ("ResNet-18, the right port in both modes", "the same check again")
    ]


def whisper() -> list[list[str]]:
    import transformers

    from benchmarks.mutations import loaded

    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    original = transformers.FlaxWhisperForConditionalGeneration
    source = inspect.getsource(sys.modules[original.__module__])
    rng = np.random.default_rng(0)
    inputs = {
        "input_features": rng.standard_normal((1, 80, 3000), np.float32),
        "decoder_input_ids": rng.integers(0, 50000, (1, 8)),
    }
    tensors = {name: torch.tensor(x) for name, x in inputs.items()}

    def torch_fn(model: Any, **inputs: Any) -> torch.Tensor:
        return model(**inputs, use_cache=False).logits

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "wrong_gelu.py")
        path.write_text(source.replace("approximate=False", "approximate=True", 1))
        net = loaded(original, path)(model.config, _do_init=False)
        mapping = port.match(model, {"params": net.params_shape_tree})
        variables = mapping.copy_weights()

        def flax_fn(variables: Any, train: bool = False, **inputs: Any) -> Any:
            return net(**inputs, params=variables["params"], train=train).logits, {}

        def check() -> None:
            report = parity.check_model(
                mapping, kwargs=inputs, torch_fn=torch_fn, flax_fn=flax_fn, channels_last=False
            )
            _assert_fails_with_a_line(report)

        logits = cpu_seconds(
            lambda: (torch_fn(model, **tensors).shape, jax.jit(flax_fn)(variables, **inputs))
        )
        rows = [_row("whisper-tiny, a forward fault with its line", cpu_seconds(check), logits)]

    def step() -> None:
        optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)
        optimizer.zero_grad()
        model(**tensors, labels=tensors["decoder_input_ids"], use_cache=False).loss.backward()
        optimizer.step()

    def watched() -> None:
        with parity.watch(model, steps=1):
            step()

    alone = cpu_seconds(step)
    return [*rows, _row("whisper-tiny, a watched step", cpu_seconds(watched), alone)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("resnet", "wrong-resnet", "whisper"))
    what = parser.parse_args().what
    rows = whisper() if what == "whisper" else resnet(is_wrong=what == "wrong-resnet")
    print_table("CPU time", ["Check", "Seconds", "Plain work", "Ratio"], rows)


if __name__ == "__main__":
    main()
