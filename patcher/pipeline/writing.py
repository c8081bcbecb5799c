"""The last stage: where the files go, and putting them there with their manifest."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from patcher.errors import UsageError
from patcher.net.precision import Precision
from patcher.pipeline.through_pnnx import Built
from patcher.report.summary import BlobLine, Report
from patcher.runtime.cpp.header import header
from patcher.runtime.cpp.program import CMAKE, program
from patcher.runtime.digests import digest_of
from patcher.runtime.manifest import SUFFIX, Blob, Manifest, names_in
from patcher.runtime.wording import in_words, written_shape
from patcher.sources.media import labels_of
from patcher.sources.spec import GENERATE, ExportSpec
from patcher.sources.subject import Subject, shapes_of
from patcher.toolchain import pnnx_runner
from patcher.toolchain.files import publish, require_writable
from patcher.toolchain.ncnn_files import MANIFEST_NAME, NcnnFiles
from patcher.toolchain.pnnx_runner import NCNN_FILES, SIDE_FILES, TRACE
from patcher.toolchain.systems import relative

MANIFEST, ONNX = "manifest", "onnx"
GENERATOR_FILES = {
    "encoderparam": "_encoder.ncnn.param",
    "encoderbin": "_encoder.ncnn.bin",
    "tokenizer": ".tokenizer.json",
    "features": ".features.json",
}
_CPP_FILES = {"header": "_ncnn.h", "program": "_cpp/main.cpp", "cmake": "_cpp/CMakeLists.txt"}
_SCRIPTS = NCNN_FILES["ncnnpy"], SIDE_FILES["pnnxpy"]
_SCRATCH_NAMES = {**pnnx_runner.SCRATCH_NAMES, "ptpath": TRACE}


@dataclass(frozen=True)
class Proved:
    """An entry point whose files have matched the model."""

    built: Built
    precision: Precision
    files: NcnnFiles
    manifest: Manifest
    onnx_files: Mapping[Path, Path]  # by destination


@dataclass(frozen=True)
class Bundle:
    """All that an export writes, byte for byte as it is."""

    manifest: Manifest
    files: Mapping[str, Path]  # by the keys of `plan_files`
    trials: Sequence[Sequence[torch.Tensor]]
    onnx_files: Mapping[Path, Path] = field(default_factory=dict)


def plan_files(
    folder: Path,
    stem: str,
    given: Mapping[str, Path],
    keep: Path | None,
    onnx: bool = False,
    task: str | None = None,
    cpp: bool = False,
) -> dict[str, Path]:
    """Where each file will go, under pnnx's names. `keep` is a file that must not be among them."""
    stem = stem.replace("-", "_")
    suffixes = {**NCNN_FILES, MANIFEST: SUFFIX, **({ONNX: ".patched.onnx"} if onnx else {})}
    if task == GENERATE:
        suffixes |= GENERATOR_FILES
        for key in (given.keys() | {ONNX} & suffixes.keys()) - {"ncnnparam", "ncnnbin", "ptpath"}:
            raise UsageError(f"task=generate writes only ncnn's files, and no {key}")
    suffixes |= _CPP_FILES if cpp else {}
    if "pnnxpy" in given:  # the script reads the weights
        suffixes["pnnxbin"] = SIDE_FILES["pnnxbin"]
    files = {key: folder / f"{stem}{suffix}" for key, suffix in suffixes.items()}
    files.update(given)
    taken = {keep.resolve(): "the model"} if keep else {}
    taken |= _imported_among(files.values())
    for key, path in files.items():
        if (other := taken.setdefault(path.resolve(), key)) != key:
            raise UsageError(f"{path} cannot be both {other} and {key}")
    require_writable(files.values())
    return files


def _imported_among(paths: Iterable[Path]) -> dict[Path, str]:
    """The model's source is whatever Python has loaded so far."""
    names = {path.resolve().name for path in paths}
    loaded = (vars(m).get("__file__") for m in list(sys.modules.values()) if type(m) is type(sys))
    sources = (Path(file) for file in loaded if isinstance(file, str) and Path(file).name in names)
    # An earlier export's script may have been imported to try it, and is ours to replace.
    return {x.resolve(): "a source file" for x in sources if not x.name.endswith(_SCRIPTS)}


def bundle_of(graph: Proved, destinations: Mapping[str, Path]) -> Bundle:
    """Of a model that is one graph, with pnnx's side files."""
    folder = graph.built.folder
    pnnx_runner.point_scripts_at(folder, destinations)
    files = {key: folder / name for key, name in _SCRATCH_NAMES.items()}
    files |= {"ncnnparam": graph.files.param, "ncnnbin": graph.files.bin}
    return Bundle(graph.manifest, files, graph.built.prepared.tests.inputs, graph.onnx_files)


def write(
    bundle: Bundle,
    subject: Subject,
    destinations: Mapping[str, Path],
    spec: ExportSpec,
    report: Report,
) -> None:
    spec.on_step("Writing the files")
    files = {**bundle.files, MANIFEST: bundle.files["ncnnparam"].with_name(MANIFEST_NAME)}
    moves = {path: files[key] for key, path in destinations.items() if key in files}
    places = {old.name: relative(new, destinations[MANIFEST]) for new, old in moves.items()}
    manifest = replace(_relocated(bundle.manifest, places), **_record(bundle, report))
    if not manifest.generation:
        picture, labels = subject.media.described_picture(), labels_of(subject.root)
        manifest = replace(manifest, picture=picture, labels=labels)
    named = {key: files[key] for key in ("ncnnparam", "ncnnbin", *GENERATOR_FILES) if key in files}
    digests = {places[path.name]: digest_of(path) for path in named.values()}
    stem = destinations[MANIFEST].name.removesuffix(SUFFIX)
    manifest = replace(manifest, stem=stem, digests=digests)
    manifest.write(files[MANIFEST])
    report.inputs, report.outputs, report.valid_sizes = _interface(manifest)
    if "header" in destinations:
        for key, text in _cpp_texts(destinations["header"], manifest, bundle).items():
            moves[destinations[key]] = path = files[MANIFEST].with_name(key)
            path.write_text(text, encoding="utf-8")
    publish({**moves, **bundle.onnx_files})
    report.files = [*moves, *bundle.onnx_files]


def _interface(manifest: Manifest) -> tuple[list[BlobLine], list[BlobLine], list[str]]:
    def lines(blobs: list[Blob]) -> list[BlobLine]:
        return [BlobLine(x.name, written_shape(x), x.model_dtype) for x in blobs if not x.role]

    first = manifest.encoder or manifest
    own = {size for blob in first.inputs if not blob.role for size in blob.shape}
    limits = [in_words(each, first) for each in first.limits if names_in(each) <= own]
    return lines(first.inputs), lines(manifest.outputs), limits


def _cpp_texts(path: Path, manifest: Manifest, bundle: Bundle) -> dict[str, str]:
    stem, shapes = path.name.removesuffix(_CPP_FILES["header"]), shapes_of(bundle.trials[0])
    example = program(stem, path.name, manifest, shapes)
    return {"header": header(stem, manifest), "program": example, "cmake": CMAKE}


def _relocated(manifest: Manifest, places: Mapping[str, str]) -> Manifest:
    inputs = [
        replace(blob, table=replace(blob.table, bin=places[blob.table.bin])) if blob.table else blob
        for blob in manifest.inputs
    ]
    generation = manifest.generation and {
        key: places[value] if key in GENERATOR_FILES else value
        for key, value in manifest.generation.items()
    }
    return replace(
        manifest,
        param=places[manifest.param],
        bin=places[manifest.bin],
        inputs=inputs,
        generation=generation,
        encoder=manifest.encoder and _relocated(manifest.encoder, places),
    )


def _record(bundle: Bundle, report: Report) -> dict[str, Any]:
    tools = {name: version(name) for name in ("pnnx-patcher", "pnnx", "ncnn")}
    return {
        "patches": [asdict(patch) for patch in report.patches],
        "warnings": sorted({f"{finding.code}: {finding.message}" for finding in report.findings}),
        "verification": {
            "summary": f"{report.verdict}, on the exporting machine's CPU in fp32",
            "input_shapes": [list(map(list, shapes_of(inputs))) for inputs in bundle.trials],
            "outputs": [asdict(error) for error in report.errors],
            "targets": [asdict(target) for target in report.targets],
            "quantization": report.quantization and asdict(report.quantization),
            "precision": report.precision and asdict(report.precision),
        },
        "versions": {**tools, "torch": str(torch.__version__)},
    }
