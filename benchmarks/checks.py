"""What the parity checks cost in memory. It downloads a pretrained model."""

import time

import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx

from benchmarks.timing import in_new_process, peak_growth, print_table
from examples import flax_bert, resume_trainer
from jaxgrad import parity, port


def function_memory() -> float:
    x = np.random.default_rng(0).standard_normal(10**7, np.float32)
    parity.check(torch.tanh, jnp.tanh, x[:10])
    return peak_growth(lambda: parity.check(torch.tanh, jnp.tanh, x).assert_ok()) / x.nbytes


def training_costs(layers: int) -> tuple[float, float, float]:
    """The seconds, the growth of the memory in MB, and that growth to the weights."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, rows = resume_trainer.pretrained(num_hidden_layers=layers), resume_trainer.sentences()[:4]
    mapping = port.match(model, flax_bert.Bert(model.config, nnx.Rngs(0)), flax_bert.RENAME)
    batch = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    torch_optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    optimizer = port.resume(mapping, torch_optimizer)

    def check() -> None:
        losses = (lambda model, batch: model(**batch).loss, resume_trainer.loss_of)
        parity.check_training(mapping, torch_optimizer, optimizer, *losses, [batch] * 3).assert_ok()

    start, growth = time.perf_counter(), peak_growth(check)
    return time.perf_counter() - start, growth / 1e6, growth / sum(p.nbytes for p in model.parameters())


def main() -> None:
    rows = [["check on 1e7 elements: memory, to the input's", f"{in_new_process(function_memory):.1f}"]]
    print_table("The checks", ["Cost", "Ratio"], rows)
    rows = []
    for layers in (6, 12):
        costs = in_new_process(training_costs, layers)
        rows.append([str(layers), *map("{:.{}f}".format, costs, (0, 0, 1))])
    print_table("check_training on MiniLM", ["Layers", "Seconds", "Memory, MB", "To the weights"], rows)


if __name__ == "__main__":
    main()
