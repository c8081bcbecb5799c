"""The tasks, and the files that each writes."""

from pathlib import Path
from pkgutil import resolve_name

from patcher.bundle.destinations import CPP_FILES, ONNX, Destinations, plan_files
from patcher.errors import UsageError
from patcher.runtime.schedule import FORWARD, GENERATE
from patcher.sources.options import PIPELINE, Options
from patcher.tasks.plan import Plan

# Each is imported when it is asked for, so that a plain export starts sooner.
_TASKS = {
    FORWARD: "patcher.tasks.forward:Forward",
    GENERATE: "patcher.tasks.generate.plan:Generate",
    PIPELINE: "patcher.tasks.pipeline.plan:Pipelines",
}


def task_named(name: str | None) -> type[Plan]:
    if (task := _TASKS.get(str(name or FORWARD))) is None:
        raise UsageError(f'task must be "{GENERATE}" or "{PIPELINE}", or left out, not {name!r}')
    return resolve_name(task)


def destinations_for(
    stem: Path, given: Destinations, keep: Path | None, options: Options
) -> Destinations:
    """`given` has the paths that the user chose, and `keep` is the model's own file."""
    task, onnx = task_named(options.task), {ONNX: ".patched.onnx"} if options.onnx else {}
    unusual = (given.keys() | onnx.keys()) - {*task.movable_files, "ptpath"}
    if unusual and not task.has_side_files:
        raise UsageError(
            f"task={options.task} writes only ncnn's files, and takes no {min(unusual)}"
        )
    if options.cpp and not (stem.name.isprintable() and {*stem.name}.isdisjoint('"\\')):
        raise UsageError(f"C++ cannot include a file that is named after {stem.name!r}")
    further = {**onnx, **task.further_files, **(CPP_FILES if options.cpp else {})}
    files = plan_files(stem, further, given, keep)
    return {k: x for k, x in files.items() if task.has_side_files or k not in ("ncnnpy", "ptpath")}
