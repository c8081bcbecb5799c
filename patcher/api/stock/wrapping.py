"""Makes an unchanged export script go through this package."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pnnx
import torch

from patcher.api.functions import export
from patcher.api.loading import load_model_file
from patcher.api.stock.traces import with_methods
from patcher.api.stock.tracing import tracer
from patcher.report.summary import Report
from patcher.sources.source import Source
from patcher.sources.subject import ForeignModel
from patcher.toolchain.pnnx_runner import SIDE_FILES


def wrapped() -> AbstractContextManager[None]:
    """Inside the block, `torch.jit.trace` is `trace`, and `pnnx.export` is `export`.

    `torch.jit.trace_module` and `pnnx.convert` go the same way.
    """
    return _replaced(_trace, _export, _convert)


def wrapped_and_observed(on_report: Callable[[Report], None]) -> AbstractContextManager[None]:
    def observed(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            on_report(result.report)
            return result

        return call

    return _replaced(observed(_trace), observed(_export), observed(_convert))


@contextmanager
def _replaced(*functions: Callable[..., Any]) -> Iterator[None]:
    names = (torch.jit, "trace"), (pnnx, "export"), (pnnx, "convert")
    with ExitStack() as undo:
        undo.enter_context(patch.object(torch.jit, "trace_module", _trace_module, create=True))
        # Ultralytics would replace pnnx with the older one that it pins.
        if "YOLO_AUTOINSTALL" not in os.environ:
            os.environ["YOLO_AUTOINSTALL"] = "false"
            undo.callback(os.environ.pop, "YOLO_AUTOINSTALL", None)
        if checks := sys.modules.get("ultralytics.utils.checks"):
            undo.enter_context(patch.object(checks, "AUTOINSTALL", False, create=True))
        for (module, name), function in zip(names, functions, strict=True):
            undo.enter_context(patch.object(module, name, function, create=True))
        yield


def _trace_module(
    mod: torch.nn.Module,
    inputs: dict[str, Any],
    optimize: Any = None,
    check_trace: bool = True,
    check_inputs: Sequence[dict[str, Any]] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    *private: Any,
    example_inputs_is_kwarg: bool = False,
    **more_private: Any,
) -> Any:
    def traced(name: str) -> Any:
        key = "example_kwarg_inputs" if example_inputs_is_kwarg else "example_inputs"
        others = [each[name] for each in check_inputs or () if name in each]
        options = dict(check_trace=check_trace, check_inputs=others, strict=strict)
        function = mod if name == "forward" else getattr(mod, name)
        return torch.jit.trace(function, **{key: inputs[name]}, **options)

    traces = {name: traced(name) for name in inputs}
    if list(traces) == ["forward"]:
        return traces["forward"]
    examples = {n: tuple(x.values()) if example_inputs_is_kwarg else x for n, x in inputs.items()}
    return with_methods(traces, examples)


def _export(model: Any, ptpath: Any, *args: Any, **kwargs: Any) -> Any:
    """`pnnx.export` writes its side files, and returns the model itself, in eval mode."""
    given = inspect.signature(export).bind(model, ptpath, *args, **kwargs).arguments
    if isinstance(ptpath, str | os.PathLike) and not given.get("task"):
        stem = Path(ptpath).parent / Path(ptpath).stem.replace("-", "_")
        given |= {key: given.get(key) or f"{stem}{end}" for key, end in SIDE_FILES.items()}
    result, own = export(**given), model.model if isinstance(model, Source) else model
    if not isinstance(own, ForeignModel | torch.export.ExportedProgram):
        if isinstance(module := getattr(own, "__self__", own), torch.nn.Module):
            module.eval()
        result.fall_back_to(own)
    return result


def _convert(ptpath: str, *args: Any, **kwargs: Any) -> Any:
    """`pnnx.convert` takes the arguments of `pnnx.export`, less the model and `check_trace`."""
    if len(args) > _ARGUMENTS_BEFORE_CHECK_TRACE:
        *args, kwargs["fp16"] = args  # type: ignore[assignment]
    source = load_model_file(Path(ptpath))
    return _export(source, ptpath, *args, **kwargs)


_trace = tracer(for_scripts=True)
_ARGUMENTS_BEFORE_CHECK_TRACE = 17
