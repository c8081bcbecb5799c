"""The last stage: puts proved files in their places, with a record of the proof."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from patcher.bundle.bundle import Bundle
from patcher.bundle.cpp.header import header
from patcher.bundle.cpp.program import CMAKE, program
from patcher.bundle.destinations import CPP_FILES, MANIFEST, Destinations
from patcher.bundle.files import Files, new_folder, relocated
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
    manifest = replace(relocated(manifest, places), stem=stem, **described)
    manifest.write(folder / MANIFEST)
    sources = {key: Path(name) for key, name in names.items()} | {MANIFEST: folder / MANIFEST}
    if "header" in destinations:
        for key, text in _cpp_texts(destinations["header"], manifest).items():
            sources[key] = folder / key
            sources[key].write_text(text, encoding="utf-8")
    moves = {path: sources[key] for key, path in destinations.items() if key in sources}
    move_all(moves := moves | dict(side_files))
    return replace(_interface(manifest), files=[*moves])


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


def _cpp_texts(path: Path, manifest: Manifest) -> dict[str, str]:
    stem = path.name.removesuffix(CPP_FILES["header"])
    example = program(stem, path.name, manifest, manifest.verification["input_shapes"][0])
    return {"header": header(stem, manifest), "program": example, "cmake": CMAKE}
