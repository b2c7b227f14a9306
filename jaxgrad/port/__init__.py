"""Moving weights, optimizers and checkpoints from PyTorch to JAX, and back."""

from jaxgrad import _moved
from jaxgrad._bridge.layouts import after_flatten
from jaxgrad._bridge.mapping import Mapping
from jaxgrad.port._checkpoint.files import CheckpointError
from jaxgrad.port._checkpoint.reading import Checkpoint, read_checkpoint
from jaxgrad.port._checkpoint.writing import write_checkpoint
from jaxgrad.port._match.error import MatchError
from jaxgrad.port._match.matcher import match
from jaxgrad.port._match.register import register_layer
from jaxgrad.port._optimizer.counterparts import register_optimizer
from jaxgrad.port._optimizer.hand_back import hand_back, to_torch
from jaxgrad.port._optimizer.options import ResumeOptions
from jaxgrad.port._optimizer.resume import from_torch, resume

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

_moved.publish_classes(__name__)
_moved.keep_old_paths(__name__)
