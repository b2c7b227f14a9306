"""Direct preference optimization of a gated convolutional language model, against a frozen reference."""

from types import ModuleType
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from benchmarks.lines_in_loops.unseen import dpo_port
from jaxgrad import parity, port

VOCABULARY, WIDTH, KERNEL = 11, 6, 3
BETA, SMOOTHING, NLL_WEIGHT = 0.3, 0.1, 0.2
IGNORED = -100
Batch = dict[str, np.ndarray]


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.conv = nn.Conv1d(WIDTH, 2 * WIDTH, KERNEL)
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        mixed = F.glu(self.conv(F.pad(x.transpose(1, 2), (KERNEL - 1, 0))), 1)
        return self.head(self.norm(x + mixed.transpose(1, 2)))


def response_log_probs(model: LanguageModel, tokens: Tensor, labels: Tensor) -> Tensor:
    logits = model(tokens)[:, :-1].transpose(1, 2)
    return -F.cross_entropy(logits, labels[:, 1:], ignore_index=IGNORED, reduction="none").sum(1)


def train(policy: LanguageModel, reference: LanguageModel, batches: list[Batch]) -> None:
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-3, betas=(0.9, 0.95), weight_decay=0.1)
    for arrays in batches:
        batch = {name: torch.tensor(array) for name, array in arrays.items()}
        tokens = torch.cat([batch["chosen"], batch["rejected"]])
        labels = tokens.masked_fill(~torch.cat([batch["chosen_mask"], batch["rejected_mask"]]), IGNORED)
        chosen, rejected = response_log_probs(policy, tokens, labels).chunk(2)
        with torch.no_grad():
            reference_chosen, reference_rejected = response_log_probs(reference, tokens, labels).chunk(2)
        logits = (chosen - rejected) - (reference_chosen - reference_rejected)
        losses = -F.logsigmoid(BETA * logits) * (1 - SMOOTHING) - F.logsigmoid(-BETA * logits) * SMOOTHING
        nll = -chosen.sum() / batch["chosen_mask"].sum()
        optimizer.zero_grad()
        (losses.mean() + NLL_WEIGHT * nll).backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()


def _batch(rng: np.random.Generator, size: int = 4, length: int = 8) -> Batch:
    positions = np.arange(length)
    in_prompt = positions < rng.integers(1, 4, (size, 1))
    prompt, chosen, rejected = rng.integers(0, VOCABULARY, (3, size, length))
    chosen_end, rejected_end = rng.integers(5, length + 1, (2, size, 1))
    return {
        "chosen": np.where(in_prompt, prompt, chosen),
        "rejected": np.where(in_prompt, prompt, rejected),
        "chosen_mask": ~in_prompt & (positions < chosen_end),
        "rejected_mask": ~in_prompt & (positions < rejected_end),
    }


def watch() -> CaseFor:
    torch.manual_seed(0)
    policy, reference = LanguageModel(), LanguageModel().requires_grad_(False)
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    shapes = jax.eval_shape(dpo_port.init, jax.random.key(0))
    reference_params = port.match(reference, shapes).copy_weights()
    mapping = port.match(policy, shapes)
    opt_state = dpo_port.OPTIMIZER.init(mapping.copy_weights())
    with parity.watch(policy, steps=2) as run:
        train(policy, reference, batches)

    def case_for(module: ModuleType) -> Case:
        def train_step(params: Any, state: Any, batch: Batch) -> tuple[Any, Any]:
            return module.train_step(params, reference_params, state, batch)

        return Case(run, mapping, opt_state, train_step, batches)

    return case_for


LOOP = Loop(watch, dpo_port, formulas=("__call__", "sequence_log_prob", "loss_fn"))
