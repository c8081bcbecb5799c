"""The plain task: the model as it is called, in one graph."""

from collections.abc import Callable, Sequence
from typing import Any

from patcher.bundle.bundle import Bundle, Graph
from patcher.precision.quantize.choosing import FloatGraph
from patcher.precision.quantize.goals import Calibrated
from patcher.precision.quantize.samples import split, stored_for
from patcher.runtime.manifest import STATE
from patcher.runtime.schedule import FORWARD
from patcher.sources.calibration import Calibration, is_causal
from patcher.sources.media import labels_of
from patcher.sources.spec import Quantization
from patcher.tasks.plan import Cases, Converted, Part, Plan
from patcher.verify.proof import Workspace


class Forward(Plan):
    def parts(self) -> list[Part]:
        return [Part(FORWARD, self.subject, self.options.state)]

    def link(self, graphs: Sequence[Graph]) -> Bundle:
        return Bundle(graphs, graphs[0].ports.as_method)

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
        return {"picture": subject.media.described_picture(), "labels": labels_of(subject.root)}
