"""The last stage: puts proved files in their places, with a record of the proof."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from patcher.bundle.bundle import Bundle
from patcher.bundle.cpp.folder import Travelling, write_cpp
from patcher.bundle.destinations import CPP_FILES, MANIFEST, Destinations
from patcher.bundle.files import Files, new_folder, relocated
from patcher.bundle.probes import probes_of
from patcher.errors import ExportError
from patcher.report.findings import Finding
from patcher.report.progress import step
from patcher.report.summary import BlobLine, Report
from patcher.runtime.digests import digest_of
from patcher.runtime.formulas import names_in
from patcher.runtime.manifest import SUFFIX, Blob, Manifest
from patcher.runtime.pipelines import written
from patcher.runtime.wording import in_words, written_shape
from patcher.toolchain.files import move_all
from patcher.toolchain.systems import relative

_ENDS = "param", "bin"


def publish(
    files: Files,
    proved_digest: str,
    described: Mapping[str, Any],
    side_files: Mapping[Path, Path],
    destinations: Destinations,
    cases: Sequence[Travelling],
) -> Report:
    """`described` has the manifest's fields that no run reads. `side_files` are by destination."""
    step("Writing the files")
    manifest, folder, home = files.manifest, new_folder(files.folder), destinations[MANIFEST]
    digests = {name: digest_of(Path(name)) for name in manifest.files}
    if (files.digest, digests) != (proved_digest, manifest.digests):
        raise ExportError([Finding("mismatch", "the files changed after they were proved")])
    stems = ((x.name if f"{x.name}param" in destinations else "ncnn", x) for x in manifest.graphs)
    names = {
        f"{stem}{end}": getattr(x, end) for stem, x in stems for end in _ENDS
    } | manifest.assets
    places = {name: relative(destinations[key], home) for key, name in names.items()}
    stem = home.name.removesuffix(SUFFIX)
    manifest = replace(
        relocated(manifest, places), stem=stem, probes=probes_of(manifest), **described
    )
    manifest.write(folder / MANIFEST)
    sources = {key: Path(name) for key, name in names.items()} | {MANIFEST: folder / MANIFEST}
    moves = {path: sources[key] for key, path in destinations.items() if key in sources}
    moves, named = (
        moves | dict(side_files),
        [destinations[x] for x in CPP_FILES if x in destinations],
    )
    scratch = new_folder(folder)
    for_cpp = write_cpp(manifest, cases, scratch) if named else []
    move_all(moves | {home.parent / path: scratch / path for path in for_cpp})
    return replace(_interface(manifest), files=[*moves, *named])


def record_of(report: Report, bundle: Bundle, trials: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """The manifest's fields that say what was done and proved."""
    return {
        "fp16": any(graph.has_fp16 for graph in bundle.graphs),
        "patches": [asdict(patch) for patch in report.patches],
        "warnings": sorted({f"{finding.code}: {finding.message}" for finding in report.findings}),
        "verification": {
            "summary": f"{report.verdict}, on the exporting machine's CPU in fp32",
            "input_shapes": [[list(x.shape) for x in inputs] for inputs in trials],
            "outputs": [asdict(error) for error in report.errors],
            "targets": [asdict(target) for target in report.targets],
            "quantization": report.quantization and asdict(report.quantization),
            "precision": report.precision and asdict(report.precision),
        },
        "modules": {
            graph.ports.name: {x.name: x.origin.module for x in graph.net if x.origin.module}
            for graph in bundle.graphs
        },
        "versions": {name: version(name) for name in ("pnnx-patcher", "pnnx", "ncnn", "torch")},
    }


def _interface(manifest: Manifest) -> Report:
    def lines(blobs: list[Blob]) -> list[BlobLine]:
        return [BlobLine(x.name, written_shape(x), x.model_dtype) for x in blobs if not x.role]

    if manifest.is_pipeline:
        prefixes = {name: f"{name}: " * (len(manifest.methods) > 1) for name in manifest.methods}
        taken = (
            (prefixes[name], x) for name, m in manifest.methods.items() for x in m.arguments or ()
        )
        return Report(
            inputs=[
                BlobLine(at + x.name, written(x), x.dtype * (x.shape is not None))
                for at, x in taken
            ]
        )
    first = manifest.first_called
    own = {size for blob in first.inputs if not blob.role for size in blob.shape}
    limits = [in_words(each, first) for each in first.limits if names_in(each) <= own]
    return Report(inputs=lines(first.inputs), outputs=lines(manifest.outputs), valid_sizes=limits)
