"""The `run` command."""

import runpy
import sys
import traceback
import warnings
from pathlib import Path

from patcher.api.stock.wrapping import wrapped_and_observed
from patcher.cli.output import Output
from patcher.errors import ExportError, PatcherError, UsageError, summarize
from patcher.report.findings import Finding
from patcher.report.summary import Report


def run_script(script: Path, arguments: list[str], output: Output) -> None:
    if not script.is_file():
        raise UsageError(f"cannot read {script}: No such file")
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    warnings.filterwarnings("ignore", r"(?s).*warning\[", module="patcher")  # the summary has them
    reports = []

    def on_report(report: Report) -> None:
        reports.append(report)
        output.add_export(report)

    try:
        with wrapped_and_observed(on_report):
            runpy.run_path(str(script), run_name="__main__")
    except PatcherError:
        raise
    except Exception as error:
        log = "".join(traceback.format_exception(error))
        finding = Finding("script-failed", f"{script} raised {summarize(error)}", log=log)
        raise ExportError([finding]) from error
    if not reports:
        raise UsageError(f"{script} called none of torch.jit.trace, pnnx.export and pnnx.convert")
