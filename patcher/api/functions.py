"""The public functions."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from patcher.api.patched_model import Adapter, PatchedModel
from patcher.api.traces import as_saved
from patcher.errors import ExportError, UsageError
from patcher.graph.ir import type_of
from patcher.pipeline.check import check_model
from patcher.pipeline.convert import convert, convert_to_trace, patch_model
from patcher.pipeline.preparing import Prepared
from patcher.pipeline.stock_route import proved_stock_trace
from patcher.pipeline.writing import plan_files
from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.shapes.examples import subject_for
from patcher.sources.hubs import with_prompt
from patcher.sources.pnnx_arguments import apply_pnnx_settings, shapes_from_lists
from patcher.sources.source import Source
from patcher.sources.spec import DEFAULT_TIMEOUT, ExportSpec, Normalization, Quantization
from patcher.sources.subject import Subject
from patcher.targets.profiles import find_targets
from patcher.toolchain.emit import blob_inputs
from patcher.toolchain.pnnx_runner import SIDE_FILES, input_shape
from patcher.toolchain.shown_sizes import shown_blobs
from patcher.torch_private import stock_trace

PathLike = str | os.PathLike[str]

# Set by `wrapped`: the caller was written for stock torch and pnnx, and may rely on their habits.
AS_STOCK = ContextVar("as_stock", default=False)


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
    *,
    tolerance: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    disable: Iterable[str] = (),
    target: str | Iterable[str] = (),
    state: Mapping[str, str] | None = None,
    task: str | None = None,
    quantize: str | None = None,
    calibration: PathLike | Iterable[Any] | None = None,
    max_loss: float | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    cpp: bool = False,
    until: str | Iterable[str] = (),
    max_count: int | None = None,
    profile: bool = False,
) -> PatchedModel:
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
    targets = find_targets(_names(target))
    spec = ExportSpec(
        bool(fp16),
        tolerance,
        timeout,
        _names(disable),
        targets,
        state=state or {},
        task=task,
        quantization=Quantization.of(quantize, calibration, max_loss, task),
        max_count=max_count,
        profile=profile,
    )
    notes = apply_pnnx_settings(device, _names(customop), _names(moduleop), optlevel)
    source = model if isinstance(model, Source) else Source(model, Path(ptpath).stem)
    given = {key: Path(path) for key, path in paths.items() if path is not None}
    if source.file:  # `pnnx.convert`, for which the trace is the input
        del given["ptpath"]
    if AS_STOCK.get() and not task:
        stem = Path(ptpath).stem.replace("-", "_")
        given = {key: Path(ptpath).with_name(stem + end) for key, end in SIDE_FILES.items()} | given
    files = plan_files(Path(ptpath).parent, source.stem, given, source.file, task=task, cpp=cpp)
    # As in pnnx, real inputs win over shapes.
    shapes = shapes_from_lists(input_shapes if inputs is None else None, input_types)
    shapes2 = shapes_from_lists(input_shapes2 if inputs2 is None else None, input_types2)
    inputs = source.inputs if inputs is None else inputs
    stated = Normalization.of(mean, std)
    source = replace(
        source, inputs=inputs, inputs2=inputs2, until=_names(until), normalization=stated
    )
    subject = subject_for(with_prompt(source) if task else source, shapes, shapes2)
    converted = convert(subject, spec, files, notes)
    if not AS_STOCK.get() or subject.is_foreign or subject.is_exported:
        return PatchedModel(converted)
    subject.root.eval()
    return PatchedModel(converted, at_other_sizes=subject.function)


def trace(
    func: Any,
    example_inputs: Any = None,
    optimize: bool | None = None,
    check_trace: bool = True,
    check_inputs: Sequence[Any] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    _force_outplace: bool = False,
    _module_class: Any = None,
    _compilation_unit: Any = None,
    example_kwarg_inputs: dict[str, Any] | None = None,
    _store_inputs: bool = True,
    *,
    inputs2: Any = None,
    tolerance: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    disable: Iterable[str] = (),
) -> torch.jit.ScriptModule:
    """A trace of `func` that stock pnnx converts. Takes the arguments of `torch.jit.trace`.

    It is proved in ncnn first, or only in PyTorch if `check_trace` is false. Sizes are fixed,
    unless `inputs2` or one of `check_inputs` has other ones.
    """
    inputs = example_inputs if example_kwarg_inputs is None else example_kwarg_inputs
    subject = subject_for(Source(func, "", None, inputs, inputs2, check_inputs or ()))
    spec = ExportSpec(False, tolerance, timeout, _names(disable))
    options = dict(example_kwarg_inputs=example_kwarg_inputs, check_trace=False, strict=strict)
    stock = partial(stock_trace, func, example_inputs, **options)
    may_be_stock = AS_STOCK.get() and check_trace and isinstance(func, torch.nn.Module)
    found = proved_stock_trace(subject, spec, stock) if may_be_stock else None
    traced, report = found or _lowered_trace(subject, spec, check_trace, strict)
    for finding in report.findings:
        warnings.warn(str(finding), stacklevel=2)
    vars(traced)["report"] = report
    return traced


def _lowered_trace(
    subject: Subject, spec: ExportSpec, in_ncnn: bool, strict: bool
) -> tuple[Any, Report]:
    saved = partial(as_saved, may_return_dict=not strict)
    converted, traced = convert_to_trace(subject, spec, in_ncnn, saved)
    ready, report = converted.prepared, converted.report
    report.findings += _changed_inputs(ready) + _changed_second_shape(ready)
    # The trace itself fails at a size that it would get wrong.
    Adapter(ready, checks_sizes=not AS_STOCK.get()).attach(traced)
    return traced, report


def patch(
    model: Any,
    inputs: Any,
    inputs2: Any = None,
    *,
    tolerance: float | None = None,
    disable: Iterable[str] = (),
) -> PatchedModel:
    """An export-friendly module that is called like `model`, and matches it in PyTorch."""
    spec = ExportSpec(tolerance=tolerance, disable=_names(disable))
    return PatchedModel(patch_model(subject_for(Source(model, "", None, inputs, inputs2)), spec))


def check(
    model: Any,
    inputs: Any,
    inputs2: Any = None,
    *,
    tolerance: float | None = None,
    disable: Iterable[str] = (),
    target: str | Iterable[str] = (),
) -> list[Finding]:
    """Every error and warning that can be found without running pnnx."""
    spec = ExportSpec(
        tolerance=tolerance, disable=_names(disable), targets=find_targets(_names(target))
    )
    try:
        return check_model(subject_for(Source(model, "", None, inputs, inputs2)), spec).findings
    except ExportError as error:
        return error.findings


def _names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _changed_inputs(ready: Prepared) -> list[Finding]:
    example = ready.subject.examples[0]
    rows = zip(ready.subject.names, example, ready.program.inputs, strict=True)
    changed = [name for name, x, node in rows if x.dtype != type_of(node).dtype or x.ndim == 0]
    finding = Finding(
        "input-changed",
        f"the trace takes {', '.join(changed)} as float32 with at least one axis, as ncnn needs",
        "warning",
        next=f"give pnnx 'inputshape={input_shape(blob_inputs(ready.program, example))}', or none",
    )
    return [finding] if changed else []


def _changed_second_shape(ready: Prepared) -> list[Finding]:
    if not ready.subject.dynamic_axes:
        return []
    given = ready.subject.examples[:2]
    shown = input_shape(shown_blobs(ready.program, given)[1])
    finding = Finding(
        "input-changed",
        "a size that can vary is equal in both examples, and pnnx would take it for fixed",
        "warning",
        next=f"give pnnx 'inputshape2={shown}'",
    )
    return [] if shown == input_shape(blob_inputs(ready.program, given[1])) else [finding]
