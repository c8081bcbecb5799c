"""What each command does with one model. This is where torch comes in."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from patcher.capture.state import borrowed
from patcher.checking import check_model
from patcher.conversion import convert, plan_files
from patcher.errors import ExportError, UsageError
from patcher.foreign_files import verify_files
from patcher.project.job import Job
from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.shapes.axes import AxisRule, axis_rules
from patcher.shapes.diagnosis import diagnose
from patcher.shapes.examples import subject_for, written_all
from patcher.shapes.probe import Probe, types_of
from patcher.sources.arrays import read_arrays
from patcher.sources.model_names import load_source
from patcher.sources.pnnx_arguments import apply_pnnx_settings
from patcher.sources.source import Source
from patcher.sources.subject import Subject


def _load(job: Job) -> tuple[Source, list[Finding]]:
    given = job.settings
    notes = apply_pnnx_settings(given.device, given.customop, given.moduleop, given.optlevel)
    return _with_arrays(load_source(job.model, job.trust_remote_code), job), notes


def _with_arrays(source: Source, job: Job) -> Source:
    if job.settings.input:
        source = replace(source, inputs=read_arrays(job.settings.input), inputs2=None)
    if job.settings.input2:
        source = replace(source, inputs2=read_arrays(job.settings.input2))
    return source


def _subject(source: Source, job: Job) -> Subject:
    return subject_for(source, job.settings.inputshape, job.settings.inputshape2)


def convert_job(job: Job) -> Report:
    source, notes = _load(job)
    folder = job.output or (source.file.parent if source.file else Path())
    stem = job.name.replace("/", "_") or source.stem
    files = plan_files(folder, stem, job.settings.paths, source.file, job.onnx)
    ready, _ = convert(_subject(source, job), job.options, files, notes)
    return ready.report


def check_job(job: Job) -> Report:
    source, notes = _load(job)
    report = check_model(_subject(source, job), job.options)
    report.findings += notes
    return report


def verify_job(job: Job, param: Path) -> Report:
    subject, options = _subject(_load(job)[0], job), job.options
    report = verify_files(subject, param, options)
    if others := options.other_runtimes:
        checked = check_model(subject, replace(options, targets=others))
        report.findings += checked.findings
        report.targets += checked.targets
    return report


def onnx_job(job: Job, out: Path, method: str, chunk_size: int | None, stub: bool) -> Report:
    from patcher.onnx_rewrite import rewrite
    from patcher.sources.onnx_inputs import load_onnx_file
    from patcher.targets.pulsar2 import check_operators

    if others := [target.name for target in job.options.targets if target.kind != "pulsar2"]:
        raise UsageError(f"`onnx` takes the pulsar2 targets; use `check` for {others[0]}")
    source = _with_arrays(load_onnx_file(Path(job.model)), job)
    rewrite.plan_onnx_files(source.model, Path(job.model), out)
    subject, scans = _subject(source, job), rewrite.ScanOptions(method, chunk_size, stub)
    rewritten = rewrite.rewrite_onnx(source.model, subject, scans, job.options)
    for target in job.options.targets:
        check_operators(rewritten.model, target, rewritten.report, rewritten.added)
    if rewritten.report.ok:
        rewrite.verify_and_write(source.model, subject, rewritten, out, job.options)
    return rewritten.report


def shapes_job(job: Job) -> tuple[dict[str, Any], str]:
    """The result as data and as text."""
    subject = subject_for(_load(job)[0], job.settings.inputshape, shapes_only=True)
    types, probe = types_of(subject.examples[0]), Probe(subject)
    with borrowed(subject.root):
        if failure := probe.failure(types):
            raise ExportError([diagnose(subject, subject.examples[0]) or failure.finding])
        rules = axis_rules(probe, types)
    inputs, lines = [], [f"inputshape={written_all(types)}"]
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
    parts += [f"a multiple of {rule.multiple}"] * (rule.multiple > 1)
    return ", ".join(parts + [f"at most {rule.most}"] * bool(rule.most))
