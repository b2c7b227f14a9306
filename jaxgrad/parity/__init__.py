"""Checking a JAX port against its PyTorch original, and finding where they disagree."""

from jaxgrad import _moved
from jaxgrad.parity._function.check import check, record
from jaxgrad.parity._init import check_init
from jaxgrad.parity._io.archive import RecordingError
from jaxgrad.parity._io.recording import Recording, load
from jaxgrad.parity._io.verdict import diff
from jaxgrad.parity._judge.finding import Finding, Location
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._loop.check import check_run, watch
from jaxgrad.parity._loop.run import Run
from jaxgrad.parity._loop.training import check_training
from jaxgrad.parity._model.check import check_model, record_model
from jaxgrad.parity._optimizer.check import check_optimizer, record_optimizer
from jaxgrad.parity._replay import replay

__all__ = [
    "Finding",
    "Location",
    "Recording",
    "RecordingError",
    "Report",
    "Run",
    "check",
    "check_init",
    "check_model",
    "check_optimizer",
    "check_run",
    "check_training",
    "diff",
    "load",
    "record",
    "record_model",
    "record_optimizer",
    "replay",
    "watch",
]

_moved.publish_classes(__name__)
_moved.keep_old_paths(__name__)
