"""The last stage: where the files go, and putting them there with their manifest."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from patcher.errors import UsageError
from patcher.pipeline.through_pnnx import Built
from patcher.report.summary import Report
from patcher.runtime.manifest import SUFFIX
from patcher.sources.spec import ExportSpec
from patcher.sources.subject import shapes_of
from patcher.toolchain import pnnx_runner
from patcher.toolchain.files import publish, require_writable
from patcher.toolchain.ncnn_files import MANIFEST_NAME, NcnnFiles
from patcher.toolchain.pnnx_runner import NCNN_FILES, SIDE_FILES, TRACE, relative
from patcher.verify.size_conditions import ValidSizes

MANIFEST, ONNX = "manifest", "onnx"
_SCRIPTS = NCNN_FILES["ncnnpy"], SIDE_FILES["pnnxpy"]
_SCRATCH_NAMES = {**pnnx_runner.SCRATCH_NAMES, MANIFEST: MANIFEST_NAME, "ptpath": TRACE}


@dataclass(frozen=True)
class Proved:
    """An entry point's files, which are written byte for byte as they are."""

    built: Built
    files: NcnnFiles
    valid: ValidSizes
    has_fp16: bool
    onnx_files: Mapping[Path, Path]  # by destination


def plan_files(
    folder: Path, stem: str, given: Mapping[str, Path], keep: Path | None, onnx: bool = False
) -> dict[str, Path]:
    """Where each file will go, under pnnx's names. `keep` is a file that must not be among them."""
    stem = stem.replace("-", "_")
    suffixes = {**NCNN_FILES, MANIFEST: SUFFIX, **({ONNX: ".patched.onnx"} if onnx else {})}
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


def write(
    graphs: Sequence[Proved], destinations: Mapping[str, Path], spec: ExportSpec, report: Report
) -> None:
    spec.on_step("Writing the files")
    (graph,) = graphs  # a manifest describes one graph
    folder = graph.built.folder
    replace(
        graph.built.manifest(graph.valid),
        param=relative(destinations["ncnnparam"], destinations[MANIFEST]),
        bin=relative(destinations["ncnnbin"], destinations[MANIFEST]),
        **_record(graph, report),
    ).write(folder / MANIFEST_NAME)
    pnnx_runner.point_scripts_at(folder, destinations)
    sources = {key: folder / name for key, name in _SCRATCH_NAMES.items()}
    sources |= {"ncnnparam": graph.files.param, "ncnnbin": graph.files.bin}
    moves = {path: sources[key] for key, path in destinations.items() if key != ONNX}
    publish({**moves, **graph.onnx_files})
    report.files = [*moves, *graph.onnx_files]


def _record(graph: Proved, report: Report) -> dict[str, Any]:
    tools = {name: version(name) for name in ("pnnx-patcher", "pnnx", "ncnn")}
    trials = graph.built.prepared.tests.inputs
    return {
        "fp16": graph.has_fp16,
        "patches": [asdict(patch) for patch in report.patches],
        "warnings": sorted({f"{finding.code}: {finding.message}" for finding in report.findings}),
        "verification": {
            "summary": f"{report.verdict}, on the exporting machine's CPU in fp32",
            "input_shapes": [list(map(list, shapes_of(inputs))) for inputs in trials],
            "outputs": [asdict(error) for error in report.errors],
            "targets": [asdict(target) for target in report.targets],
            "precision": report.precision and asdict(report.precision),
        },
        "versions": {**tools, "torch": str(torch.__version__)},
    }
