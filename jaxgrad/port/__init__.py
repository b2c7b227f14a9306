"""Moving weights, optimizers and checkpoints from PyTorch to JAX, and back."""

from jaxgrad.port._checkpoint import Checkpoint, read_checkpoint
from jaxgrad.port._files import CheckpointError
from jaxgrad.port._layouts import after_flatten
from jaxgrad.port._mapping import Mapping
from jaxgrad.port._match import MatchError, match
from jaxgrad.port._resume import ResumeOptions, from_torch, resume
from jaxgrad.port._way_back import hand_back, to_torch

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
    "resume",
    "to_torch",
]
