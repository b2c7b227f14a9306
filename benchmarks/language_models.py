"""The memory and the time that the checks take on SmolLM2-135M, at two depths. It downloads the model."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import peft
import torch
import transformers
from flax import nnx

import jaxgrad
from benchmarks.timing import in_new_process, peak_growth, print_table
from examples import flax_llama
from jaxgrad import parity, port

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = np.random.default_rng(0).integers(0, 49152, (1, 32))


def loaded(layers: int, rank: int = 0) -> port.Mapping:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, num_hidden_layers=layers, dtype=torch.float32, use_cache=False
    )
    net = nnx.eval_shape(lambda: flax_llama.Llama(model.config, nnx.Rngs(0), rank=rank))
    if rank:
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=rank, lora_alpha=rank, target_modules=["q_proj", "v_proj"], init_lora_weights="gaussian"
        )
        model = peft.get_peft_model(model, config)
    mapping = port.match(model, net, flax_llama.RENAME)
    mapping.copy_weights()
    return mapping


def measured(mapping: port.Mapping, work: Callable[[], object]) -> tuple[float, float, float]:
    """The weights and the rise of the peak in MiB, and the seconds."""
    start = time.perf_counter()
    growth = peak_growth(work)
    return (
        sum(p.nbytes for p in mapping.torch_model.parameters()) / 2**20,
        growth / 2**20,
        time.perf_counter() - start,
    )


def model_costs(layers: int) -> tuple[float, float, float]:
    mapping = loaded(layers)
    return measured(mapping, lambda: parity.check_model(mapping, TOKENS, modes=("eval",)).assert_ok())


def failure_costs(layers: int, is_backward: bool) -> tuple[float, float, float]:
    """With the search for the line."""
    mapping = loaded(layers)
    if not is_backward:
        mapping.flax_model.model.layers.self_attn.base = 10_000

    def forward(net: Any, tokens: jax.Array) -> jax.Array:
        return jaxgrad.scaled_gradient(net(tokens), 0.9 if is_backward else 1.0)

    def work() -> None:
        report = parity.check_model(mapping, TOKENS, modes=("eval",), flax_fn=forward)
        assert report.failures[0].jax_at, report

    return measured(mapping, work)


def loop_costs(layers: int, rank: int, steps: int, is_checked: bool) -> tuple[float, float, float]:
    """Without `is_checked`, the two loops just train."""
    mapping = loaded(layers, rank)
    model = mapping.torch_model
    trained = nnx.LoRAParam if rank else nnx.Param

    @nnx.jit
    def step(net: Any, optimizer: Any, tokens: jax.Array) -> None:
        def loss(net: Any) -> jax.Array:
            return jaxgrad.nn.functional.cross_entropy(net(tokens)[:, :-1], tokens[:, 1:])

        optimizer.update(net, nnx.grad(loss, argnums=nnx.DiffState(0, trained))(net))

    def train(adamw: torch.optim.Optimizer) -> None:
        for _ in range(steps):
            adamw.zero_grad()
            model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
            adamw.step()

    def work() -> None:
        adamw = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
        optimizer = port.resume(mapping, adamw)
        if is_checked:
            with parity.watch(model, steps) as run:
                train(adamw)
            parity.check_run(run, mapping, optimizer, step, [TOKENS] * steps).assert_ok()
        else:
            train(adamw)
            step(mapping.flax_model, optimizer, TOKENS)
            jax.block_until_ready(nnx.state(optimizer))

    return measured(mapping, work)


CASES = {
    "check_model, one mode": (model_costs,),
    "check_model, with a wrong rotary base": (failure_costs, False),
    "check_model, with a wrong gradient": (failure_costs, True),
    "LoRA: watch and check_run, 2 steps": (loop_costs, 8, 2, True),
    "LoRA: watch and check_run, 4 steps": (loop_costs, 8, 4, True),
    "all weights: the training alone": (loop_costs, 0, 2, False),
    "all weights: watch and check_run, 2 steps": (loop_costs, 0, 2, True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name has this in it")
    parser.add_argument("--layers", type=int, nargs="+", default=[10, 30])
    args = parser.parse_args()
    rows = []
    for name, (function, *arguments) in CASES.items():
        for layers in args.layers * (args.only in name):
            weights, growth, seconds = in_new_process(function, layers, *arguments)
            figures = f"{weights:.0f}", f"{growth:.0f}", f"{growth / weights:.1f}", f"{seconds:.0f}"
            rows.append([name, str(layers), *figures])
            print(*rows[-1], sep=", ", file=sys.stderr)  # The whole takes long.
    print_table("SmolLM2-135M", ["Check", "Layers", "W, MiB", "Rise, MiB", "To W", "Seconds"], rows)


if __name__ == "__main__":
    main()
