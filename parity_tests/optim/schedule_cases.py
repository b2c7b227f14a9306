"""The table of schedulers: the name of torch's class, then its arguments."""

import importlib

import torch

SINGLE = [
    ("StepLR", 7, 0.5),
    ("MultiStepLR", [0, 5, 5, 30], 0.7),
    ("ExponentialLR", 0.97),
    ("ExponentialLR", 0.3),
    ("ConstantLR",),
    ("ConstantLR", 0.5, 0),
    ("LinearLR",),
    ("LinearLR", 1.0, 0.0, 20),
    ("PolynomialLR", 20, 2.5),
    ("CosineAnnealingLR", 13),
    ("CosineAnnealingLR", 13, 0.01),
    ("CosineAnnealingWarmRestarts", 7),
    ("CosineAnnealingWarmRestarts", 3, 2, 0.01),
    ("LambdaLR", lambda t: 1 / (1 + t)),
    ("MultiplicativeLR", lambda t: 1 - 1 / (t + 3)),
    ("CyclicLR", 0.01, 0.1, 4),
    ("CyclicLR", 0.01, 0.1, 3, 8, "triangular2"),
    ("CyclicLR", 0.01, 0.1, 5, None, "exp_range", 0.97),
    ("CyclicLR", 0.01, 0.1, 5, 2, "triangular", 1.0, lambda n: 1 / n, "cycle", False),
    ("OneCycleLR", 0.1, 60),
    ("OneCycleLR", 0.1, None, 6, 10, 0.25, "linear", True, 0.8, 0.9, 10.0, 100.0, True),
    ("SWALR", 0.03, 7),
    ("SWALR", 0.3, 5, "linear"),
    ("SWALR", 0.03, 0),
    ("CyclicLR", 0.01, 0.1, 4.3, 2.1),
]
WARM_UP, DECAY, STEP, COSINE = ("LinearLR", 0.1, 1.0, 8), ("ExponentialLR", 0.97), SINGLE[0], SINGLE[9]
COMBINED = [
    ("SequentialLR", [WARM_UP, COSINE], [8]),
    ("SequentialLR", [WARM_UP, SINGLE[12], SINGLE[14], STEP], [5, 20, 33]),
    ("SequentialLR", [("CyclicLR", 0.1, 0.3, 4), DECAY], [10]),
    ("ChainedScheduler", [WARM_UP, DECAY, STEP, SINGLE[1], SINGLE[8], SINGLE[4]]),
    ("ChainedScheduler", [WARM_UP, COSINE, DECAY]),
    ("ChainedScheduler", [SINGLE[10], STEP]),
    ("ChainedScheduler", [DECAY, SINGLE[11], STEP]),
    ("ChainedScheduler", [("SequentialLR", [WARM_UP, COSINE], [8]), DECAY]),
    ("SequentialLR", [COSINE, ("SWALR", 0.03, 7)], [8]),
    ("ChainedScheduler", [("SWALR", 0.03, 7), DECAY]),
]
if torch.__version__ >= (2, 13):  # torch 2.11 starts the first scheduler even where the milestone is 0.
    COMBINED.append(("SequentialLR", [("ConstantLR", 0.1, 0), DECAY], [0]))
LR, STEPS = 0.1, 60


def in_torch(module, optimizer, name, *args):
    if name == "SequentialLR":
        return module.SequentialLR(
            optimizer, [in_torch(module, optimizer, *part) for part in args[0]], args[1]
        )
    if name == "ChainedScheduler":
        return module.ChainedScheduler([in_torch(module, optimizer, *part) for part in args[0]], optimizer)
    if name == "SWALR":
        return importlib.import_module("torch.optim.swa_utils").SWALR(optimizer, *args)
    return getattr(module, name)(optimizer, *args)
