"""The frame around every run."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from patcher.capture.patch_engine import without_patches
from patcher.capture.state import borrowed
from patcher.errors import ExportError, PatcherError, UsageError, nearest_hint, summarize
from patcher.lowering.loops import recurrences
from patcher.lowering.rules import load_rules
from patcher.plugins import MODULE_PATCHES, RULES, load_plugins
from patcher.report.findings import Finding, merge_repeats
from patcher.report.summary import Report
from patcher.sources.memory import raise_if_out_of_memory
from patcher.sources.spec import ExportSpec
from patcher.sources.subject import ForeignModel, Subject
from patcher.toolchain.versions import require_recent_tools


@contextmanager
def reporting(subject: Subject, spec: ExportSpec) -> Iterator[Report]:
    """The model stays borrowed during the block, and an error there gains the report so far."""
    require_recent_tools()
    report = Report(findings=list(load_plugins()))
    _check_patch_names(spec.disable)
    with borrowed(subject.root) as findings, without_patches(spec.disable):
        report.findings += findings
        try:
            yield report
        except ExportError as error:
            raise_if_out_of_memory(error.__cause__)
            new = [finding for finding in error.findings if finding not in report.findings]
            error.findings[:] = merge_repeats(new + report.findings)
            if isinstance(subject.function, ForeignModel):
                error.findings[:] = map(subject.function.reworded, error.findings)
            error.report = report
            raise
        except PatcherError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            message = "pnnx-patcher itself failed on this model; please report it"
            log = "".join(traceback.format_exception(error))
            finding = Finding("internal-error", message, why=summarize(error), log=log)
            raise ExportError([finding, *report.findings]) from error
    report.findings = merge_repeats(report.findings)


def _check_patch_names(names: tuple[str, ...]) -> None:
    load_rules()
    known = [*RULES.by_name, *MODULE_PATCHES.by_name, recurrences.NAME]
    for name in set(names).difference(known):
        raise UsageError(f"there is no patch named {name!r} to disable{nearest_hint(name, known)}")
