"""Checking a JAX port against its PyTorch original, and finding where they disagree."""

from jaxgrad.parity._check import check, check_optimizer, record, record_optimizer, replay
from jaxgrad.parity._format import RecordingError
from jaxgrad.parity._model import check_model
from jaxgrad.parity._recording import Recording, load
from jaxgrad.parity._report import Finding, Report
from jaxgrad.parity._training import check_training
from jaxgrad.parity._verdict import diff

__all__ = [
    "Finding",
    "Recording",
    "RecordingError",
    "Report",
    "check",
    "check_model",
    "check_optimizer",
    "check_training",
    "diff",
    "load",
    "record",
    "record_optimizer",
    "replay",
]
