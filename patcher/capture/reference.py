"""Runs the unpatched model, for the results that everything else is judged against."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from patcher.capture.patch_engine import kernel_fallbacks
from patcher.plugins import REFERENCE_NOTES
from patcher.sources.subject import Subject


def run_reference(subject: Subject, inputs: Sequence[Tensor]) -> Any:
    """Whatever had to stand in for part of the model is told in `subject.reference_notes`."""
    token = REFERENCE_NOTES.set(subject.reference_notes)
    try:
        with kernel_fallbacks(subject.root, subject.reference_notes):
            return subject(inputs)
    finally:
        REFERENCE_NOTES.reset(token)
