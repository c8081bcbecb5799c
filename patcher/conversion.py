"""The way through, from a lowered model on: trace, pnnx, the proof in ncnn, and the files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from patcher.errors import ExportError, UsageError
from patcher.graph.ir import Program, constant_of, type_of
from patcher.graph.sizes import Binding
from patcher.manifest import SUFFIX, Manifest
from patcher.options import Options
from patcher.pipeline import Prepared, make_draft, reporting, with_fresh_trials
from patcher.proof import prove
from patcher.report.findings import Finding
from patcher.sources.subject import Subject, shapes_of
from patcher.targets.mending import Mender
from patcher.toolchain import pnnx_runner
from patcher.toolchain.emit import blob_inputs, trace_program
from patcher.toolchain.files import publish, require_writable, scratch_folder
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.pnnx_runner import NCNN_FILES, SIDE_FILES, TRACE, relative
from patcher.toolchain.shown_sizes import shown_blobs
from patcher.verify.describe import describe
from patcher.verify.locating import Route
from patcher.verify.size_conditions import ValidSizes, valid_sizes

MANIFEST, ONNX = "manifest", "onnx"
_SCRATCH_NAMES = {**pnnx_runner.SCRATCH_NAMES, MANIFEST: f"model{SUFFIX}", "ptpath": TRACE}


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
    for key, path in files.items():
        if (other := taken.setdefault(path.resolve(), key)) != key:
            raise UsageError(f"{path} cannot be both {other} and {key}")
    require_writable(files.values())
    return files


def convert(
    subject: Subject, options: Options, files: Mapping[str, Path], notes: Sequence[Finding] = ()
) -> tuple[Prepared, Any]:
    """Writes `files` only once ncnn has matched the model. The second result is the trace."""
    with reporting(subject, options) as report:
        report.findings += notes
        draft = make_draft(subject, options, report)
        if not report.ok:
            with_fresh_trials(draft, options)  # which raises
        options.on_step("Tracing")
        program, shown = draft.program, subject.examples[: 2 if subject.dynamic_axes else 1]
        traced = trace_program(program, subject.examples[0])
        examples = shown_blobs(program, shown)
        with scratch_folder(2 * _bytes_of_constants(program)) as folder:
            traced.save(str(folder / TRACE))
            with pnnx_runner.running_pnnx(folder, examples, options.fp16, files, options.timeout):
                prepared = with_fresh_trials(draft, options)
                onnx_files = through_onnx(prepared, options, folder, files.get(ONNX))
                options.on_step("Running pnnx")
            made = NcnnFiles(folder / _SCRATCH_NAMES[MANIFEST], options.timeout)
            valid = valid_sizes(prepared.captured, program, prepared.judge.inputs, examples[1:])
            _manifest(prepared, folder, valid).write(made.manifest)
            feed = partial(blob_inputs, program)
            route = Route(
                subject, prepared.captured, program, made, lambda: (traced, feed), options.fp16
            )
            mender = Mender(made, program, subject.examples[0], examples, options.fp16)
            prove(route, prepared.judge, options, report, mender)
            if files:
                options = replace(options, fp16=mender.has_fp16)
                valid = _proved_range(prepared, options, made, valid)
                _write(prepared, options, made, valid, files, onnx_files)
    return prepared, traced


def _bytes_of_constants(program: Program) -> int:
    constants = map(constant_of, program.live_nodes())
    return sum(x.nbytes for x in constants if x is not None)


def _manifest(prepared: Prepared, folder: Path, valid: ValidSizes) -> Manifest:
    names, axes = (prepared.subject.names, prepared.judge.names), pnnx_runner.batch_axes(folder)
    dtypes = [type_of(node).dtype for node in prepared.program.inputs]
    return describe(prepared.captured, *names, dtypes, axes, valid)


def _write(
    prepared: Prepared,
    options: Options,
    made: NcnnFiles,
    valid: ValidSizes,
    files: Mapping[str, Path],
    onnx_files: Mapping[Path, Path],
) -> None:
    options.on_step("Writing the files")
    replace(
        _manifest(prepared, made.folder, valid),
        param=relative(files["ncnnparam"], files[MANIFEST]),
        bin=relative(files["ncnnbin"], files[MANIFEST]),
        **_record(prepared, options),
    ).write(made.manifest)
    pnnx_runner.point_scripts_at(made.folder, files)
    moves = {path: made.folder / _SCRATCH_NAMES[key] for key, path in files.items() if key != ONNX}
    publish({**moves, **onnx_files})
    prepared.report.files = [*moves, *onnx_files]


def through_onnx(
    prepared: Prepared, options: Options, scratch: Path, destination: Path | None
) -> dict[Path, Path]:
    """Checks the targets that are not ncnn. Returns the ONNX files, by their destinations."""
    if not destination and not options.other_runtimes:
        return {}
    # onnxscript takes seconds to import.
    from patcher.onnx_rewrite.whole_model import write_onnx
    from patcher.targets.other_runtimes import check_other_runtimes

    path = scratch / ONNX / (destination.name if destination else "model.onnx")
    path.parent.mkdir()
    written = cache(lambda: write_onnx(prepared, options, path))
    check_other_runtimes(
        prepared.subject,
        lambda: prepared.captured,
        lambda: prepared.judge,
        lambda: (written()[0], path),
        options,
        prepared.report,
    )
    return {destination.with_name(file.name): file for file in written()[1]} if destination else {}


def _proved_range(
    prepared: Prepared, options: Options, made: NcnnFiles, valid: ValidSizes
) -> ValidSizes:
    """Tiny sizes take other paths in ncnn, so the range starts where it is proved."""
    if not valid.ranges:
        return valid
    judge, tolerance = prepared.judge, options.tolerance_for(options.fp16)
    bindings = [prepared.captured.sizes.bind(shapes_of(inputs)) for inputs in judge.inputs]
    proved = {symbol: min(binding[symbol] for binding in bindings) for symbol in valid.ranges}
    for lowest in _lower_edges(valid, proved):
        with suppress(ExportError):
            trial = prepared.fresh.at_sizes(lowest)
            if trial and not judge.verdict(made.run([trial.inputs]), tolerance, [trial]).failures:
                return valid.starting_at(lowest)
    return valid.starting_at(proved)


def _lower_edges(valid: ValidSizes, proved: Binding) -> list[dict[Any, int]]:
    lowest = valid.smallest(proved)
    above = valid.starting_at({symbol: size + 1 for symbol, size in lowest.items()})
    return [edge for edge in (lowest, above.smallest(proved)) if edge != proved]


def _record(prepared: Prepared, options: Options) -> dict[str, Any]:
    report = prepared.report
    tools = {name: version(name) for name in ("pnnx-patcher", "pnnx", "ncnn")}
    return {
        "fp16": options.fp16,
        "patches": [asdict(patch) for patch in report.patches],
        "warnings": sorted({f"{finding.code}: {finding.message}" for finding in report.findings}),
        "verification": {
            "input_shapes": [
                list(map(list, shapes_of(inputs))) for inputs in prepared.judge.inputs
            ],
            "outputs": [asdict(error) for error in report.errors],
            "targets": [asdict(target) for target in report.targets],
        },
        "versions": {**tools, "torch": str(torch.__version__)},
    }
