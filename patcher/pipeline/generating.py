"""The stage that joins a generator's graphs, and proves them on whole texts."""

import tempfile
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from patcher.errors import ExportError
from patcher.net.caching import with_own_cache
from patcher.net.net import Net
from patcher.net.tying import find_tie
from patcher.pipeline.proving import layer_times, prove_steady
from patcher.pipeline.quantized_files import float_graph
from patcher.pipeline.quantized_generator import quantized_generator
from patcher.pipeline.writing import GENERATOR_FILES, Bundle, Proved
from patcher.report.findings import Finding, Origin
from patcher.report.summary import Report, TargetResult
from patcher.runtime.generation import ASSETS
from patcher.runtime.manifest import CACHE, LENGTH, POSITIONS, Manifest, evaluate_formula, names_in
from patcher.sources.spec import ExportSpec
from patcher.targets.registry import export_targets
from patcher.tasks.generate.assets import save_features, save_tokenizer
from patcher.tasks.generate.settings import context_of
from patcher.tasks.generate.task import DECODER, ENCODER, Generating
from patcher.toolchain.ncnn_files import MANIFEST_NAME, NcnnFiles
from patcher.toolchain.ncnn_runner import Backend
from patcher.verify.runs import Requirement, Runs
from patcher.verify.test_set import TestSet

_NAMES = {key: f"model{suffix}" for key, suffix in GENERATOR_FILES.items()}
_NO_LIMIT = 1 << 24


def bundle_generator(
    task: Generating, graphs: Mapping[str, Proved], spec: ExportSpec, scratch: Path, report: Report
) -> Bundle:
    floats = files = _written(task, scratch, report, graphs)
    spec.on_step("Generating in PyTorch")
    texts = task.texts()
    _prove(runs := Runs(floats, spec.timeout), texts, spec, report)
    prove_steady(runs, texts, lambda layer: Origin(), spec, report)
    if wanted := spec.quantization:
        join = partial(_written, task, scratch, Report())
        files = quantized_generator(task, graphs, floats, join, wanted, spec, report)
    if spec.profile:
        nets = (float_graph(graphs[x], False, spec).net for x in (DECODER, ENCODER) if x in graphs)
        origins = [{layer.name: layer.origin for layer in net} for net in nets]
        report.profile = layer_times(files, texts.trials[1], origins, spec)
    manifest, folder = Manifest.read(files.manifest), files.folder
    names = {**_NAMES, "ncnnparam": manifest.param, "ncnnbin": manifest.bin}
    paths = {key: folder / name for key, name in names.items() if (folder / name).exists()}
    return Bundle(manifest, paths, texts.inputs)


def _written(
    task: Generating, scratch: Path, report: Report, graphs: Mapping[str, Proved]
) -> NcnnFiles:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    manifest = _joined(task, graphs, folder)
    replace(manifest, generation=_described(task, manifest, folder, report)).write(
        folder / MANIFEST_NAME
    )
    return NcnnFiles(folder / MANIFEST_NAME)


def _joined(task: Generating, graphs: Mapping[str, Proved], folder: Path) -> Manifest:
    """Writes the nets as they ship: with ncnn's own cache, and one copy of a tied table."""
    nets = {name: graph.built.net for name, graph in graphs.items()}
    manifests = {name: graph.manifest for name, graph in graphs.items()}
    found, precision = (
        {n: find_tie(nets[n], "in0", nets[DECODER]) for n in nets},
        graphs[DECODER].precision,
    )
    ties = {name: tie for name, tie in found.items() if tie and tie.can_be_read(precision)}
    nets[DECODER], manifests[DECODER] = _cached(nets[DECODER], task.with_roles(manifests[DECODER]))
    if ENCODER in manifests:
        files = {"param": _NAMES["encoderparam"], "bin": _NAMES["encoderbin"]}
        manifests[ENCODER] = replace(manifests[ENCODER], **files)  # type: ignore[arg-type]
    for name, graph in graphs.items():
        net = ties[name].without_table(nets[name]) if name in ties else nets[name]
        nets[name] = graph.precision.applied_to(net)
        nets[name].write(folder / manifests[name].param, folder / manifests[name].bin)
    for name, tie in ties.items():
        ids, *others = manifests[name].inputs
        table = tie.table(nets[DECODER], precision, manifests[DECODER].bin)
        manifests[name] = replace(manifests[name], inputs=[replace(ids, table=table), *others])
    return replace(manifests[DECODER], encoder=manifests.get(ENCODER))


def _cached(net: Net, manifest: Manifest) -> tuple[Net, Manifest]:
    blobs = {blob.name: blob.blob for blob in manifest.outputs}
    carried = {b.blob: blobs[b.about] for b in manifest.inputs if b.role == CACHE and b.about}
    net, moved = with_own_cache(net, carried)
    inputs, outputs = (
        [replace(blob, is_opaque=True) if blob.blob in moved else blob for blob in each]
        for each in (manifest.inputs, manifest.outputs)
    )
    return net, replace(manifest, inputs=inputs, outputs=outputs)


def _described(
    task: Generating, manifest: Manifest, folder: Path, report: Report
) -> dict[str, Any]:
    text, notes = save_tokenizer(task.model, folder / _NAMES["tokenizer"])
    report.findings += [*notes, *save_features(task.model, folder / _NAMES["features"])]
    assets = {key: _NAMES[key] for key in ASSETS if (folder / _NAMES[key]).exists()}
    context = _context(manifest, task.context)
    is_cut = context != context_of(task.model.config)
    return {**task.described, **text, **assets, "context": context, "context_is_cut": is_cut}


def _context(manifest: Manifest, stated: int | None) -> int | None:
    """The most tokens that the decoder can read, by its configuration and by its graph."""
    new = str(manifest.inputs[0].shape[-1])
    counted = next((str(b.shape[-1]) for b in manifest.inputs if b.role == LENGTH), new)
    limits = [stated, manifest.sizes.get(counted, {}).get("max")]
    limits += [b.range[1] + 1 for b in manifest.inputs if b.role == POSITIONS and b.range]
    conditions = [c for c in manifest.conditions if names_in(c) <= {new, counted}]

    def is_too_long(length: int) -> bool:
        return not all(evaluate_formula(c, {new: 1, counted: length}) for c in conditions)

    limits.append(bisect_left(range(1, _NO_LIMIT + 1), True, key=is_too_long))
    context = min(filter(None, limits), default=_NO_LIMIT)
    return context if context < _NO_LIMIT else None


def _prove(runs: Runs, texts: TestSet, spec: ExportSpec, report: Report) -> None:
    here = Requirement(Backend(), texts, spec.tolerance_for(spec.fp16))
    elsewhere: Sequence[tuple[str, Requirement]] = [
        (target.name, each)
        for target in export_targets(spec)
        for each in target.requirements(texts)
    ]
    for name, requirement in [("", here), *elsewhere]:
        backend = requirement.backend.name
        spec.on_step(f"Generating in {backend}")
        verdict = runs.verdict(requirement)
        if verdict.failures:
            why = "each call matches by itself, so the cache is not carried as the model carries it"
            raise ExportError(
                Finding("mismatch", f"in {backend}, {how}", why=why) for _, how in verdict.failures
            )
        if name:
            summary = f"error {verdict.worst:.2g}"
            report.targets.append(TargetResult(name, f"generated on {backend}", summary))
        else:
            report.errors, report.trials = verdict.errors, len(texts.trials)
            report.calls = max(len(trial.expected[0]) for trial in texts.trials)
