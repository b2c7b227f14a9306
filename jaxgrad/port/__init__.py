"""Moving weights, optimizers and checkpoints from PyTorch to JAX, and back."""

from jaxgrad._bridge.layouts import after_flatten
from jaxgrad._bridge.mapping import Mapping
from jaxgrad.port._checkpoint import Checkpoint, read_checkpoint
from jaxgrad.port._files import CheckpointError
from jaxgrad.port._match import MatchError, match
from jaxgrad.port._optimizers import register_optimizer
from jaxgrad.port._register import register_layer
from jaxgrad.port._resume import ResumeOptions, from_torch, resume
from jaxgrad.port._way_back import hand_back, to_torch
from jaxgrad.port._writing import write_checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Mapping",
    "MatchError",
    "ResumeOptions",
    "after_flatten",
    "from_torch",
    "hand_back",
    "match",
    "read_checkpoint",
    "register_layer",
    "register_optimizer",
    "resume",
    "to_torch",
    "write_checkpoint",
]
