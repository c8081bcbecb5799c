"""The public functions."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from patcher.api.patched_model import PatchedModel
from patcher.errors import ExportError, UsageError
from patcher.pipeline.check import check_model, proved_in_torch
from patcher.pipeline.convert import convert
from patcher.pipeline.frame import framed
from patcher.report.findings import Finding
from patcher.shapes.examples import subject_for
from patcher.sources.options import Options, names_in, taking
from patcher.sources.pnnx_arguments import apply_pnnx_settings, shapes_from_lists
from patcher.sources.source import Source
from patcher.targets.profiles import find_targets
from patcher.tasks.plan import Part
from patcher.tasks.registry import destinations_for, task_named

PathLike = str | os.PathLike[str]


@taking(
    "tolerance timeout disable target state task quantize calibration max_loss mean std cpp until "
    "max_count profile choices"
)
def export(
    model: Any,
    ptpath: PathLike,
    inputs: Any = None,
    inputs2: Any = None,
    input_shapes: Sequence[Any] | None = None,
    input_types: str | Sequence[str] | None = None,
    input_shapes2: Sequence[Any] | None = None,
    input_types2: str | Sequence[str] | None = None,
    device: str | None = None,
    customop: str | Sequence[str] | None = None,
    moduleop: str | Sequence[str] | None = None,
    optlevel: int | None = None,
    pnnxparam: PathLike | None = None,
    pnnxbin: PathLike | None = None,
    pnnxpy: PathLike | None = None,
    pnnxonnx: PathLike | None = None,
    ncnnparam: PathLike | None = None,
    ncnnbin: PathLike | None = None,
    ncnnpy: PathLike | None = None,
    check_trace: bool = True,
    fp16: bool = True,
    **keywords: Any,
) -> Any:
    """Converts `model` to ncnn files beside `ptpath`, and proves that they match it.

    Takes the arguments of `pnnx.export`. The result can be called like the model, and its
    `report` says what was patched and measured. Raises `ExportError`, and writes nothing, unless
    stock ncnn matched the unpatched model; `check_trace=False` does not turn that off.
    """
    if not isinstance(ptpath, str | os.PathLike) or not Path(ptpath).name:
        raise UsageError(f"ptpath must be a file name such as 'model.pt', not {ptpath!r:.60}")
    paths = {
        "pnnxparam": pnnxparam, "pnnxbin": pnnxbin, "pnnxpy": pnnxpy, "pnnxonnx": pnnxonnx,
        "ncnnparam": ncnnparam, "ncnnbin": ncnnbin, "ncnnpy": ncnnpy, "ptpath": ptpath,
    }  # fmt: skip
    is_placed = any(path is not None for key, path in paths.items() if key != "ptpath")
    options = Options.of(fp16=bool(fp16), has_own_paths=is_placed, **keywords)
    find_targets(options.target)  # so that a wrong name fails before the model runs
    notes = apply_pnnx_settings(
        device, names_in(customop or ()), names_in(moduleop or ()), optlevel
    )
    source = model if isinstance(model, Source) else Source(model, Path(ptpath).stem)
    given = {key: Path(path) for key, path in paths.items() if path is not None}
    if source.file:  # `pnnx.convert`, for which the trace is the input
        del given["ptpath"]
    files = destinations_for(Path(ptpath).with_name(source.stem), given, source.file, options)
    # As in pnnx, real inputs win over shapes.
    shapes = shapes_from_lists(input_shapes if inputs is None else None, input_types)
    shapes2 = shapes_from_lists(input_shapes2 if inputs2 is None else None, input_types2)
    source = replace(source, inputs=source.inputs if inputs is None else inputs, inputs2=inputs2)
    source = replace(source, until=options.until, normalization=options.normalization)
    subject = task_named(options.task).subject_of(source, options, shapes, shapes2)
    made = convert(subject, options, files, notes)
    if made.module:
        vars(made.module)["report"] = made.report
        return made.module
    return PatchedModel(made.first.prepared, made.report, made.first.graph.ports)


@taking("tolerance disable")
def patch(model: Any, inputs: Any, inputs2: Any = None, **keywords: Any) -> PatchedModel:
    """An export-friendly module that is called like `model`, and matches it in PyTorch."""
    options, subject = Options.of(**keywords), subject_for(Source(model, "", None, inputs, inputs2))
    with framed(subject, options) as (journal, _):
        journal.add((ready := proved_in_torch(Part("", subject), options, has_loader=False)).report)
    return PatchedModel(ready, journal.report)


@taking("tolerance disable target")
def check(model: Any, inputs: Any, inputs2: Any = None, **keywords: Any) -> list[Finding]:
    """Every error and warning that can be found without running pnnx."""
    options = Options.of(**keywords)
    try:
        return check_model(subject_for(Source(model, "", None, inputs, inputs2)), options).findings
    except ExportError as error:
        return error.findings
