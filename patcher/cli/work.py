"""What each command does with one model. This is where torch comes in."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from patcher.api.loading import load_source
from patcher.capture.state import borrowed
from patcher.cli.job import Job
from patcher.cli.settings import are_media
from patcher.errors import ExportError, UsageError
from patcher.pipeline.check import check_model
from patcher.pipeline.convert import convert
from patcher.pipeline.verify import verify_files
from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.shapes.axes import AxisRule, axis_rules
from patcher.shapes.diagnosis import diagnose
from patcher.shapes.examples import subject_for, written_all
from patcher.shapes.probe import Probe, types_of
from patcher.sources.arrays import read_arrays
from patcher.sources.hubs import change_generation
from patcher.sources.options import PIPELINE
from patcher.sources.pnnx_arguments import apply_pnnx_settings
from patcher.sources.source import Source
from patcher.sources.subject import Subject
from patcher.tasks.registry import destinations_for, task_named


def _load(job: Job) -> tuple[Source, list[Finding]]:
    given = job.settings
    notes = apply_pnnx_settings(given.device, given.customop, given.moduleop, given.optlevel)
    source = load_source(job.model, job.options.trust_remote_code, job.options.task == PIPELINE)
    change_generation(source.model, job.options.generation)
    source = replace(source, until=job.options.until, normalization=job.options.normalization)
    return _with_arrays(source, job), notes


def _with_arrays(source: Source, job: Job) -> Source:
    if are_media(job.settings.input):
        source = replace(source, media_files=[*map(Path, job.settings.input)])
    elif job.settings.input:
        source = replace(source, inputs=read_arrays(job.settings.input), inputs2=None)
    if are_media(job.settings.input2):
        raise UsageError("input2 takes arrays; for another size of a picture, give inputshape2")
    if job.settings.input2:
        source = replace(source, inputs2=read_arrays(job.settings.input2))
    return source


def _subject(source: Source, job: Job) -> Subject:
    shapes = job.settings.inputshape, job.settings.inputshape2
    return task_named(job.options.task).subject_of(source, job.options, *shapes)


def convert_job(job: Job) -> Report:
    source, notes = _load(job)
    folder = job.options.output or (source.file.parent if source.file else Path())
    stem = job.name.replace("/", "_") or source.stem
    files = destinations_for(folder / stem, job.settings.paths, source.file, job.options)
    return convert(_subject(source, job), job.options, files, notes).report


def check_job(job: Job) -> Report:
    source, notes = _load(job)
    return check_model(_subject(source, job), job.options) + Report(notes)


def verify_job(job: Job, param: Path) -> Report:
    return verify_files(_subject(_load(job)[0], job), param, job.options)


def onnx_job(job: Job, out: Path, method: str, chunk_size: int | None, stub: bool) -> Report:
    from patcher.onnx.inputs import load_onnx_file
    from patcher.onnx.rewrite import ScanOptions, plan_onnx_files
    from patcher.pipeline.rewrite_onnx import rewrite_file

    source = _with_arrays(load_onnx_file(Path(job.model)), job)
    plan_onnx_files(source.model, Path(job.model), out)
    scans = ScanOptions(method, chunk_size, stub)
    return rewrite_file(source.model, _subject(source, job), scans, job.options, out)


def shapes_job(job: Job) -> tuple[dict[str, Any], str]:
    """The result as data and as text."""
    subject = subject_for(_load(job)[0], job.settings.inputshape, shapes_only=True)
    types, probe = types_of(subject.examples[0]), Probe(subject)
    with borrowed(subject.root):
        if failure := probe.failure(types):
            raise ExportError([diagnose(subject, subject.examples[0]) or failure.finding])
        rules = axis_rules(probe, types)
    inputs, lines = [], [f"'inputshape={written_all(types)}'"]
    for index, (name, each) in enumerate(zip(subject.names, types, strict=True)):
        axes = [{"size": n, **asdict(rules[index, d])} for d, n in enumerate(each.shape)]
        dtype = str(each.dtype).removeprefix("torch.")
        inputs.append({"name": name, "shape": each.shape, "dtype": dtype, "axes": axes})
        lines.append(f"input {index} ({name}), {dtype}")
        lines += [
            f"  axis {d}  {n:<6} {_in_words(rules[index, d], subject.names)}"
            for d, n in enumerate(each.shape)
        ]
    return {"inputshape": written_all(types), "inputs": inputs}, "\n".join(lines)


def _in_words(rule: AxisRule, names: list[str]) -> str:
    others = " and ".join(f"axis {dim} of {names[index]}" for index, dim in rule.tied_to)
    parts = [f"tied to {others}" if others else rule.kind]
    if rule.multiple > 1:
        parts.append(f"a multiple of {rule.multiple}")
    if rule.most:
        parts.append(f"at most {rule.most}")
    return ", ".join(parts)
