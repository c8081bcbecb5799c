"""The plain task: the model as it is called, in one graph."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from patcher.bundle.bundle import Bundle, Graph
from patcher.bundle.destinations import Destinations, with_files
from patcher.errors import ExportError, PatcherError
from patcher.interface.preparing import GUESSED
from patcher.precision.quantize.choosing import FloatGraph
from patcher.precision.quantize.goals import Calibrated
from patcher.precision.quantize.samples import split, stored_for
from patcher.report.findings import Finding
from patcher.runtime.manifest import STATE
from patcher.runtime.schedule import FORWARD
from patcher.sources.calibration import Calibration, is_causal
from patcher.sources.media import labels_of
from patcher.sources.options import Options
from patcher.sources.spec import Quantization
from patcher.sources.subject import Subject
from patcher.tasks.plan import Cases, Converted, Part, Plan
from patcher.verify.proof import Workspace

_ABOUT_COUNTS = re.compile(
    r"follows? the values|depends on the values|would need more than|^a (Python value|size|cond)"
)


class Forward(Plan):
    """It is cut like a pipeline where a count or a phase keeps one graph from being right."""

    def __init__(
        self, subject: Subject, options: Options, scratch: Path, may_cut: bool = True
    ) -> None:
        super().__init__(subject, options, scratch)
        needs_one = options.state or options.max_count or options.onnx or subject.is_exported
        self._may_cut = may_cut and not (needs_one or options.has_own_paths)

    def parts(self) -> list[Part]:
        return [Part(FORWARD, self.subject, self.options.state, may_guess=not self._may_cut)]

    def instead(self, error: ExportError, part: Part | None) -> Plan | None:
        errors = [finding for finding in error.findings if finding.is_error]
        is_about_counts = all(map(_may_be_about_counts, errors))
        if not (self._may_cut and (is_about_counts or errors[0].code == "mismatch")):
            return None
        from patcher.tasks.pipeline.plan import Pipelines  # which most exports do without

        is_guess = errors[0].message == GUESSED
        padded = Forward(self.subject, self.options, self.scratch, False) if is_guess else None
        with suppress(PatcherError):
            cut = Pipelines.cutting(self.subject, self.options, self.scratch, padded)
            if cut.has_unsteady_phase or (is_about_counts and cut.has_counts):
                return cut
        return padded

    def link(self, graphs: Sequence[Graph]) -> Bundle:
        assets = {"tokenizer": self._tokenizer} if self._text else {}
        return Bundle(graphs, graphs[0].ports.as_method, assets)

    @cached_property
    def _text(self) -> dict[str, Any] | None:
        """It writes the tokenizer of a model that came with one."""
        if "input_ids" not in self.subject.names:
            return None
        return self.subject.media.described_text(self._tokenizer)

    @property
    def _tokenizer(self) -> Path:
        return self.scratch / "model.tokenizer.json"

    def destinations(self, given: Destinations) -> Destinations:
        return with_files(given, {"tokenizer": ".tokenizer.json"}, ()) if self._text else given

    def cases(self, of_first_part: Callable[[], Cases]) -> Cases:
        return of_first_part()

    def calibrated(
        self, parts: Sequence[Converted], wanted: Quantization, workspace: Workspace
    ) -> Calibrated:
        (part,), graph = parts, parts[0].graph
        given = Calibration(part.prepared.subject, wanted)
        has_state = any(blob.role == STATE for blob in graph.ports.inputs)
        if wanted.calibration is None:
            example, *samples = stored_for(graph, part.prepared, None, workspace)
            held_out = [example]
        else:
            samples, held_out = split(stored_for(graph, part.prepared, given, workspace), has_state)
        kinds = is_causal(self.subject.root), wanted.is_restored
        floats = FloatGraph(graph.net, graph.ports, part.choice.shapes, samples, *kinds)
        lead_in = samples if has_state else ()
        return Calibrated([floats], held_out, floats.quality, given.findings, lead_in)

    def described(self) -> dict[str, Any]:
        subject = self.subject
        media = {
            "picture": subject.media.described_picture(),
            "sound": subject.media.described_sound(),
        }
        return media | {"text": self._text, "labels": labels_of(subject.root)}


def _may_be_about_counts(finding: Finding) -> bool:
    is_known = _ABOUT_COUNTS.search(finding.message) or _ABOUT_COUNTS.search(finding.why)
    is_unsupported = finding.code in ("unsupported-op", "frozen-value")
    return finding.code == "capture-failed" or (is_unsupported and bool(is_known))
