"""Takes a command through one model, or through all of a project's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from patcher.cli.cache import CachedCheck
from patcher.cli.dependencies import isolated, recorded_reads
from patcher.cli.job import Job, configured_jobs, make_job
from patcher.cli.output import Output
from patcher.errors import ExportError, UsageError
from patcher.report.progress import step
from patcher.report.summary import Report
from patcher.targets.profiles import find_targets
from patcher.toolchain.files import move_all, require_writable, scratch_folder

Work = Callable[[Job], Report]


def set_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """An option that was left out must not hide the value in pyproject.toml."""
    return {k: v for k, v in parameters.items() if v is not None and v is not False and v != []}


def run_jobs(
    model: str | None,
    words: Sequence[str] | None,
    keywords: Mapping[str, Any],
    output: Output,
    work: Work,
) -> None:
    given = set_options(keywords)
    if model is None:
        for name, make in configured_jobs(given).items():
            with output.for_model(name):
                _run(make(), output, work)
    elif model.partition("=")[0].startswith("input") and "=" in model:
        raise UsageError(f"give the MODEL before {model}")
    else:
        _run(make_job(model, words or [], given), output, work)


def _run(job: Job, output: Output, work: Work) -> None:
    with isolated(job.root):
        if html := job.options.report:
            if html.suffix.lower() not in (".html", ".htm"):
                raise UsageError(f"the report must be an .html file, not {html}")
            require_writable([html])
        report = reported(work, job)
        if html:
            from patcher.report.html import page

            with scratch_folder() as folder:
                (folder / "page").write_text(
                    page(job.name or job.model, report), "utf-8", "replace"
                )
                move_all({html: folder / "page"})
            report += Report(files=[html])
    output.add_report(report)


def reported(work: Work, job: Job) -> Report:
    try:
        return work(job)
    except ExportError as error:
        return replace(error.report, findings=error.findings)


def cached_check(job: Job) -> Report:
    """With nothing changed, torch is not even imported."""
    cache = CachedCheck(job)
    runs_on_a_device = any(target.runs_here for target in find_targets(job.options.target))
    if not runs_on_a_device and (report := cache.read()):
        return report
    step("Loading the model")
    from patcher.cli.work import check_job

    with recorded_reads() as reads:
        report = reported(check_job, job)
    # A mismatch names saved files, and a crash may not come again.
    is_repeatable = reads.is_complete and not any(f.log or f.stage for f in report.findings)
    if is_repeatable and not runs_on_a_device:
        cache.write(report, reads)
    return report
