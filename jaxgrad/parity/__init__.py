"""Checking a JAX port against its PyTorch original, and finding where they disagree."""

from jaxgrad.parity._check import check, check_optimizer, record, record_optimizer, replay
from jaxgrad.parity._format import RecordingError
from jaxgrad.parity._model import check_model, record_model
from jaxgrad.parity._recording import Recording, load
from jaxgrad.parity._report import Finding, Report
from jaxgrad.parity._run import check_run
from jaxgrad.parity._training import check_training
from jaxgrad.parity._verdict import diff
from jaxgrad.parity._watched import Run, watch

__all__ = [
    "Finding",
    "Recording",
    "RecordingError",
    "Report",
    "Run",
    "check",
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
