"""Keeps chosen layers in fp32, by ncnn's feature mask and with their full weights."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from patcher.graph.ir import Program
from patcher.options import Options
from patcher.report.findings import Finding, merge_repeats
from patcher.targets.half_precision import half_risks, value_problem, weight_problem, weight_risks
from patcher.toolchain import pnnx_runner
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.param import Layer, as_text
from patcher.toolchain.weights import Span, join_spans, tagged_arrays, weight_spans
from patcher.verify.compare import Results
from patcher.verify.judge import Judge
from patcher.verify.layer_table import LayerTable, layer_table

# No fp16, no bf16 and no Vulkan. A Vulkan layer in fp32 would misread its fp16 neighbours' blobs,
# so the layer goes to the CPU, where ncnn converts on the way.
_FEATURE_MASK = {"31": str(1 | 2 | 4 | 16)}
_TAKE_MASKS = {"SDPA", "Softmax"}  # to these, minus infinity does as well as any vast number
_COORDINATE_STEPS = {"BinaryOp", "Concat", "MemoryData", "Permute", "Reshape", "Split", "Tile"}


class Mender:
    """Changes `files` in place. `examples` are the blobs that pnnx was shown."""

    def __init__(
        self,
        files: NcnnFiles,
        program: Program,
        inputs: Sequence[Tensor],
        examples: Sequence[Sequence[Tensor]],
        fp16: bool,
    ) -> None:
        self.kept: dict[str, str] = {}  # by layer, the reason; none for one that only passes a blob
        self._files, self._program, self._inputs = files, program, inputs
        self._examples, self.has_fp16, self._layers = examples, fp16, files.layers
        self._notes: list[Finding] = []

    @cached_property
    def full(self) -> NcnnFiles:
        """The same net, all in fp32."""
        folder = self._files.folder / "fp32"
        folder.mkdir()
        if self.has_fp16:
            os.link(self._files.folder / pnnx_runner.TRACE, folder / pnnx_runner.TRACE)
            pnnx_runner.run_pnnx(folder, self._examples, False, (), self._files.timeout)
        else:
            shutil.copy(self._files.param, folder)
            os.link(self._files.bin, folder / self._files.bin.name)
        return replace(self._files, manifest=folder / shutil.copy(self._files.manifest, folder))

    @cached_property
    def table(self) -> LayerTable:
        return layer_table(self.full, self._program, self._inputs)

    @cached_property
    def _spans(self) -> dict[str, list[Span]]:
        return weight_spans(self._layers, self.full.bin)

    def mend(self, judge: Judge, options: Options, results: Sequence[Results]) -> Sequence[Results]:
        """The results once the files have as much precision as they need, and no more."""

        def fails(results: Sequence[Results], fp16: bool = True) -> bool:
            tolerance = options.tolerance_for(fp16)
            return self.has_fp16 and bool(judge.verdict(results, tolerance).failures)

        has_risky_weights = self.has_fp16 and weight_risks(self._program)
        if not (has_risky_weights or options.wants_vulkan or fails(results)):
            return results
        options.on_step("Finding the layers that need fp32")
        self._mend_weights()
        if options.wants_vulkan:
            self._mend_activations()
        if fails(results := self._files.run(judge.inputs) if self.kept else results):
            self._round_weights()
            results = self._files.run(judge.inputs)
        # A tolerance that the user chose is a question about fp16, and deserves its answer.
        may_give_up = options.tolerance is None and fails(results)
        if may_give_up and not fails(self.full.run(judge.inputs), fp16=False):
            self._give_up_fp16()
            return self._files.run(judge.inputs)
        return results

    def findings(self) -> list[Finding]:
        return self._notes + merge_repeats(
            Finding(
                "fp16",
                f"{why}, so it is kept in fp32",
                "warning",
                self.table.origin(name),
                layer=name,
            )
            for name, why in self.kept.items()
            if why
        )

    def _mend_weights(self) -> None:
        """Reads pnnx's own weights, since folding a batch norm can make them overflow."""
        problems = {
            name: f"a weight of {name} {problem}"
            for name, spans in self._spans.items()
            for span in tagged_arrays(spans, self.full.bin)
            if (problem := weight_problem(span.floats(self.full.bin)))
        }
        self.keep(problems)

    def _round_weights(self) -> None:
        """pnnx cuts weights short, which errs twice as far as rounding, and always towards zero."""
        full, half = self.full.bin, self._files.bin
        with half.open("r+b") as file:
            for name, spans in weight_spans(self._layers, half).items():
                for ours, exact in zip(spans, self._spans[name], strict=True):
                    if ours.size < exact.size:
                        file.seek(ours.start)
                        file.write(exact.floats(full).astype(np.float16).tobytes())

    def _give_up_fp16(self) -> None:
        shutil.copyfile(self.full.bin, self._files.bin)
        self.has_fp16 = False
        message = "fp16 weights change the result too much, so all are stored in fp32"
        advice = "a larger `tolerance` accepts them, at half the size"
        self._notes.append(Finding("fp16", message, "warning", next=advice))

    def _mend_activations(self) -> None:
        """A blob stays fp32 only if the layer that writes it and all that read it do."""
        values, kept = self.table.run.values, {}
        for layer in self._layers:
            for blob in layer.inputs:
                is_mask = layer.kind in _TAKE_MASKS and values[blob].max(initial=0) < 1e4
                if self._problem(blob) and not is_mask:
                    kept[layer.name] = ""
            for problem in filter(None, map(self._problem, layer.outputs)):
                is_first = layer.name not in kept and values[layer.outputs[0]].dtype != np.int32
                kept[layer.name] = f"the result of {layer.name} {problem}" * is_first
            if layer.kind == "GridSample" and layer.settings.get("0") == "2":  # a gather
                kept |= dict.fromkeys([layer.name, *self._coordinates(layer)], "") | kept
        for risk in half_risks(self._program, self._inputs):
            owners = (name for name, nodes in self.table.nodes.items() if risk.node in nodes)
            if (name := next(owners, None)) and risk.kind == "accumulation":
                kept[name] = f"a sum in {name} {risk.problem}"
        self.keep(kept)

    def keep(self, layers: Mapping[str, str]) -> bool:
        """Returns whether any of them is new."""
        if not (new := {name: why for name, why in layers.items() if name not in self.kept}):
            return False
        full = self.full
        self.kept |= new
        masked = [
            replace(layer, settings=layer.settings | _FEATURE_MASK)
            if layer.name in self.kept
            else layer
            for layer in self._layers
        ]
        self._files.param.write_text(as_text(masked), encoding="utf-8")
        if self.has_fp16 and any(self._spans.get(name) for name in new):
            half = self._files.bin
            pieces = [
                (full.bin, self._spans[name]) if name in self.kept else (half, spans)
                for name, spans in weight_spans(self._layers, half).items()
            ]
            join_spans(pieces, self._files.folder / "mixed").replace(half)
        return True

    def _problem(self, blob: str) -> str:
        values = self.table.run.values[blob]
        return "holds int32 bits" if values.dtype == np.int32 else value_problem(values)

    def _coordinates(self, gather: Layer) -> Iterable[str]:
        """The layers between an index and its place in the grid, which fp16 would miss."""
        writers = {blob: layer for layer in self._layers for blob in layer.outputs}
        pending, seen = [gather.inputs[1]], set()
        while pending:
            layer, values = writers[blob := pending.pop()], self.table.run.values[blob]
            is_exact = np.array_equal(values, values.astype(np.float16))
            if layer.name not in seen and layer.kind in _COORDINATE_STEPS and not is_exact:
                seen.add(layer.name)
                pending += layer.inputs
        return seen
