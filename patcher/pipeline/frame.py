"""The frame around every run."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from patcher.capture.patch_engine import without_patches
from patcher.capture.state import borrowed
from patcher.devices.device import Device
from patcher.errors import ExportError, Journal, PatcherError, UsageError, nearest_hint, summarize
from patcher.interface.preparing import Prepared
from patcher.lowering.loops import recurrences
from patcher.lowering.rules import load_rules
from patcher.plugins import MODULE_PATCHES, RULES, load_plugins
from patcher.report.findings import Finding, merge_repeats
from patcher.sources.memory import raise_if_out_of_memory
from patcher.sources.options import Options
from patcher.sources.subject import ForeignModel, Subject
from patcher.tasks.plan import Converted, Part, Plan
from patcher.toolchain.files import scratch_folder
from patcher.toolchain.versions import require_recent_tools
from patcher.verify.proof import Workspace

_Done = TypeVar("_Done", Converted, Prepared)


@contextmanager
def framed(subject: Subject, options: Options) -> Iterator[tuple[Journal, Workspace]]:
    """The model stays borrowed during the block, and an error there gains the report so far."""
    require_recent_tools()
    journal = Journal()
    journal.add(load_plugins())
    _check_patch_names(options.disable)
    with borrowed(subject.root) as findings, without_patches(options.disable):
        journal.add(findings)
        try:
            with journal, scratch_folder() as folder:
                yield journal, Workspace(folder, Device(options.timeout))
        except ExportError as error:
            raise_if_out_of_memory(error.__cause__)
            new = [finding for finding in error.findings if finding not in error.report.findings]
            error.findings[:] = merge_repeats(new + error.report.findings)
            if isinstance(subject.function, ForeignModel):
                error.findings[:] = map(subject.function.reworded, error.findings)
            raise
        except PatcherError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            message = "pnnx-patcher itself failed on this model; please report it"
            log = "".join(traceback.format_exception(error))
            finding = Finding("internal-error", message, why=summarize(error), log=log)
            raise ExportError([finding, *journal.report.findings]) from error
    journal.report = replace(journal.report, findings=merge_repeats(journal.report.findings))


def each_part(plan: Plan, work: Callable[[Part], _Done]) -> tuple[Plan, list[_Done]]:
    """With the plan that it came to in the end."""
    part = None
    try:
        with Journal() as journal:
            journal.add(plan.report)
            done = []
            for part in plan.parts():
                done.append(work(part))
                journal.add(done[-1].report)
        return plan, done
    except ExportError as error:
        if not (other := plan.instead(error, part)):
            raise
    return each_part(other, work)  # retry: cut at a count, or with fewer dynamic sizes


def _check_patch_names(names: tuple[str, ...]) -> None:
    load_rules()
    known = [*RULES.by_name, *MODULE_PATCHES.by_name, recurrences.NAME]
    for name in set(names).difference(known):
        raise UsageError(f"there is no patch named {name!r} to disable{nearest_hint(name, known)}")
