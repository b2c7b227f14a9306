"""FixMatch. A confident guess on a weakly augmented sample is the label for a strongly augmented one."""

import math
from types import ModuleType

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import fixmatch_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

FEATURES, HIDDEN, CLASSES = 6, 8, 3
TEMPERATURE, THRESHOLD, UNLABELED_WEIGHT = 0.4, 0.6, 1.5
TOTAL_STEPS = 10
Batch = dict[str, np.ndarray]


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(FEATURES, HIDDEN)
        self.norm = nn.LayerNorm(HIDDEN)
        self.head = nn.Linear(HIDDEN, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.leaky_relu(self.norm(self.hidden(x)), 0.1))


def train(model: Classifier, batches: list[Batch]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=5e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: math.cos(7 * math.pi * step / (16 * TOTAL_STEPS))
    )
    for arrays in batches:
        batch = {name: torch.tensor(array) for name, array in arrays.items()}
        with torch.no_grad():
            confidence, guesses = F.softmax(model(batch["weak"]) / TEMPERATURE, -1).max(-1)
        mask = confidence >= THRESHOLD
        assert mask.any() and not mask.all(), "The threshold should keep some guesses, and drop others."
        labeled_loss = F.cross_entropy(model(batch["labeled"]), batch["labels"])
        unlabeled_loss = (F.cross_entropy(model(batch["strong"]), guesses, reduction="none") * mask).mean()
        optimizer.zero_grad()
        (labeled_loss + UNLABELED_WEIGHT * unlabeled_loss).backward()
        optimizer.step()
        scheduler.step()


def _batch(rng: np.random.Generator, labeled: int = 4, unlabeled: int = 12) -> Batch:
    samples, jitter = rng.standard_normal((2, unlabeled, FEATURES), np.float32)
    return {
        "labeled": rng.standard_normal((labeled, FEATURES), np.float32),
        "labels": rng.integers(0, CLASSES, labeled),
        "weak": samples + 0.1 * jitter,
        "strong": samples * (rng.random(samples.shape) < 0.7),
    }


def watch() -> CaseFor:
    torch.manual_seed(0)
    model = Classifier()
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    mapping = port.match(model, jax.eval_shape(fixmatch_port.init, jax.random.key(0)))
    opt_state = fixmatch_port.OPTIMIZER.init(mapping.copy_weights())
    with parity.watch(model, steps=2) as run:
        train(model, batches)

    def case_for(module: ModuleType) -> Case:
        return Case(run, mapping, opt_state, module.train_step, batches)

    return case_for


LOOP = Loop(watch, fixmatch_port, formulas=("__call__", "guess_labels", "cross_entropy", "loss_fn"))
