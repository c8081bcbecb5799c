"""Rewrites the scans and Einsums of an ONNX file, and proves the result in onnxruntime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from patcher.errors import ExportError, UsageError
from patcher.onnx.files import Session, scans_in
from patcher.onnx.model import OnnxModel
from patcher.onnx.parts import Part, PartMaker, constant_of, fail_beyond
from patcher.onnx.runner import data_file, run_onnx, save_onnx
from patcher.onnx.scan import SCAN, scan_dtype, scan_operands, splice
from patcher.report.findings import Finding, Origin, merge_repeats
from patcher.report.progress import step
from patcher.report.summary import AppliedPatch, Report
from patcher.scans.selective import check_method
from patcher.shapes.probe import types_of, with_sizes
from patcher.sources.example_values import resized
from patcher.sources.spec import Tolerances
from patcher.sources.subject import Subject
from patcher.toolchain.files import move_all, require_writable, scratch_folder
from patcher.verify.fresh import Spread, draw
from patcher.verify.test_set import TestSet
from patcher.verify.trials import FRESH_TRIALS, Trial, example_trials

STUB_KEY = "pnnx_patcher.scans_stubbed"
LONGEST_KEY = "pnnx_patcher.longest_scan"
_OLDEST_OPSET = 11

Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class ScanOptions:
    method: str = "chunked"
    chunk_size: int | None = None
    stub: bool = False


@dataclass(frozen=True)
class Rewritten:
    model: ir.Model
    added: list[ir.Node]
    report: Report


def plan_onnx_files(source: OnnxModel, origin: Path, out: Path) -> None:
    files = [out, data_file(out)]
    for theirs in (origin, *source.model.meta.get("files", ())):
        if any(path.exists() and path.samefile(theirs) for path in files):
            raise UsageError(f"writing {out} would overwrite {theirs}; choose another name")
    require_writable(files)


def rewrite_onnx(source: OnnxModel, subject: Subject, scans: ScanOptions) -> Rewritten:
    check_method(scans.method, scans.chunk_size)
    step("Finding the shapes")
    example_trials(subject)
    model = source.model.clone()
    if model.opset_imports.get("", 0) < _OLDEST_OPSET:
        model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), 11))
    _declare_inputs(model, subject)
    nodes = [n for n in model.graph if n.op_type == "Einsum" or (n.domain, n.op_type) == SCAN]
    operands: list[Any] = [
        value for node in nodes for value in node.inputs if value is not None and value.name
    ]
    session = Session(model, [str(v.name) for v in operands if constant_of(v) is None])
    runs = [session(feed) for feed in _feeds(source, subject, 0)]

    step("Rewriting")
    added, bounds = [], []
    with scratch_folder() as folder:
        maker = PartMaker(runs, model.opset_imports[""], folder)
        for node in nodes:
            if node.op_type == "Einsum":
                part = maker.einsum(node)
            else:
                part = (
                    _stub(node) if scans.stub else maker.scan(node, scans.method, scans.chunk_size)
                )
            operands = part.operands
            if part.longest and node.op_type != "Einsum":
                unchecked = node.inputs[0]
                added += fail_beyond(node, part.longest)
                operands = [node.inputs[0] if x is unchecked else x for x in operands]
            added += splice(node, part.graph, operands)
            bounds += [part.longest] if part.longest else []
    _tidy(model)
    einsums = sum(node.op_type == "Einsum" for node in nodes)
    form = "an identity" if scans.stub else f"the {scans.method} form"
    counts = {
        ("SelectiveScan", f"it is a custom operator, and {form} stands in"): len(nodes) - einsums,
        ("Einsum", "NPU compilers take MatMul only"): einsums,
    }
    patches = [AppliedPatch(*what, count) for what, count in counts.items() if count]
    findings = merge_repeats(_leftovers(model) + _marks(model, scans, nodes, bounds))
    return Rewritten(model, added, Report(findings, patches))


def verify_and_write(
    source: OnnxModel, subject: Subject, model: ir.Model, out: Path, tolerances: Tolerances
) -> Report:
    step("Verifying in onnxruntime")
    reference = source.model.clone()
    if STUB_KEY in model.metadata_props:  # all but the scans can still be proved
        for node in scans_in(reference):
            splice(node, _stub(node).graph, node.inputs[:1])
    feeds, session = _feeds(source, subject, FRESH_TRIALS), Session(reference)
    feeds += islice(_at_other_sizes(source, subject, session), 1)
    expected = [list(session(feed).values()) for feed in feeds]
    is_half = any(array.dtype == np.float16 for array in (*expected[0], *feeds[0].values()))
    trials = [Trial(f"set {n} of inputs", [], outputs) for n, outputs in enumerate(expected, 1)]
    tests = TestSet([str(value.name) for value in model.graph.outputs], trials)
    with scratch_folder() as folder:
        written = save_onnx(model, folder / out.name, "files" in source.model.meta)
        actual = run_onnx(folder / out.name, [list(feed.values()) for feed in feeds])
        if (verdict := tests.verdict(actual, tolerances.of(is_half))).failures:
            raise ExportError(
                Finding("mismatch", f"in onnxruntime, {x}") for _, x in verdict.failures
            )
        move_all(moves := {out.with_name(path.name): path for path in written})
    return Report(errors=verdict.errors, trials=len(feeds), runner="onnxruntime", files=[*moves])


def _feeds(source: OnnxModel, subject: Subject, fresh: int) -> list[Feed]:
    rng, first = np.random.default_rng(0), subject.examples[0]
    drawn = [[draw(x, x.shape, None, Spread.WITHIN, rng) for x in first] for _ in range(fresh)]
    calls = map(subject.arguments.call, subject.examples + drawn)
    return [source.feed(source.by_name(*call)) for call in calls]


def _at_other_sizes(source: OnnxModel, subject: Subject, session: Session) -> Iterator[Feed]:
    """Beyond the second example, by the smallest steps that the model takes."""
    types = types_of(subject.examples[-1])
    for more in (1, 2, 4, 8, 16, 32) if subject.dynamic_axes else ():
        larger = with_sizes(
            types, {(i, d): types[i].shape[d] + more for i, d in subject.dynamic_axes}
        )
        tensors = [resized(x, each) for x, each in zip(subject.examples[0], larger, strict=True)]
        feed = source.feed(source.by_name(*subject.arguments.call(tensors)))
        try:
            session(feed)
        except Exception:
            continue
        yield feed


def _declare_inputs(model: ir.Model, subject: Subject) -> None:
    """The new nodes hold only for the sizes that were seen to vary, so the rest are fixed."""
    first, last = (subject.examples[index] for index in (0, -1))
    for value, a, b in zip(model.graph.inputs, first, last, strict=True):
        sizes = zip(value.shape or a.shape, a.shape, b.shape, strict=True)
        value.shape = ir.Shape([m if m == n else declared for declared, m, n in sizes])


def _stub(node: ir.Node) -> Part:
    text = f"<ir_version: 8> stub (u) => (y) {{ y = Cast<to = {scan_dtype(node).value}>(u) }}"
    graph, u = ir.from_onnx_text(text).graph, scan_operands(node)[0]
    assert u is not None
    if u.dtype in (None, scan_dtype(node)):
        graph[0].op_type = "Identity"
        graph[0].attributes.clear()
    return Part(graph, [u])


def _tidy(model: ir.Model) -> None:
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    passes.DeduplicateInitializersPass()(model)
    passes.NameFixPass()(model)


def _leftovers(model: ir.Model) -> list[Finding]:
    findings = []
    for node in model.graph.all_nodes():
        origin, kind = Origin(node.name or "", node.op_type), node.op_type
        if kind in ("Einsum", SCAN[1]):
            message = f"{kind} is inside a Loop or an If, where its shapes cannot be found"
            findings.append(Finding("unsupported-op", message, origin=origin))
        elif node.domain or kind in ("If", "Loop", "Scan"):
            message = f"the file has its own {kind}, which few NPU compilers take"
            findings.append(Finding("onnx-leftover", message, "warning", origin))
    return findings


def _marks(
    model: ir.Model, scans: ScanOptions, nodes: Sequence[ir.Node], bounds: Sequence[int]
) -> list[Finding]:
    """What the file can no longer do is written into it, and said."""
    notes = {}
    if scans.stub and any(node.op_type == SCAN[1] for node in nodes):
        notes[STUB_KEY] = "scan-stubbed", "the scans are identities: this file is for timing only"
    if bounds:
        notes[LONGEST_KEY] = "scan-length", f"the scans fail beyond a length of {min(bounds)}"
    model.metadata_props.update({key: message for key, (_, message) in notes.items()})
    return [Finding(code, message, "warning") for code, message in notes.values()]
