"""Makes an unchanged export script go through this package."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pnnx
import torch

from patcher.api.functions import export, trace
from patcher.pipeline.loading import load_model_file
from patcher.report.summary import Report


def wrapped() -> AbstractContextManager[None]:
    """Inside the block, `torch.jit.trace` is `trace`, and `pnnx.export` is `export`.

    `pnnx.convert` converts and proves the file in the same way.
    """
    return _replaced(trace, export, _convert)


def wrapped_and_observed(on_report: Callable[[Report], None]) -> AbstractContextManager[None]:
    def observed(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            on_report(result.report)
            return result

        return call

    return _replaced(observed(trace), observed(export), observed(_convert))


@contextmanager
def _replaced(*functions: Callable[..., Any]) -> Iterator[None]:
    names = (torch.jit, "trace"), (pnnx, "export"), (pnnx, "convert")
    with ExitStack() as undo:
        for (module, name), function in zip(names, functions, strict=True):
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, function)
        yield


def _convert(ptpath: str, *args: Any, **kwargs: Any) -> Any:
    """`pnnx.convert` takes the arguments of `pnnx.export`, less the model and `check_trace`."""
    if len(args) > _ARGUMENTS_BEFORE_CHECK_TRACE:
        *args, kwargs["fp16"] = args  # type: ignore[assignment]
    source = load_model_file(Path(ptpath))
    return export(source, ptpath, *args, **kwargs)


_ARGUMENTS_BEFORE_CHECK_TRACE = 17
