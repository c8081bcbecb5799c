"""Takes a lowered graph through the trace and pnnx, to a net."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from patcher.errors import ExportError
from patcher.graph.ir import Program
from patcher.net.net import Net
from patcher.toolchain.emit import trace_program
from patcher.toolchain.narrowing import Lost, narrow_weights, widened
from patcher.toolchain.pnnx_runner import (
    NARROW_TRACE,
    SIDE_FILES,
    TRACE,
    running_pnnx,
    save_for_pnnx,
    sparing_a_core,
)

AS_TRACED = "the trace itself"  # in `wanted`, if that is what pnnx has to read


@contextmanager
def converting(
    program: Program,
    example: Sequence[Tensor],
    whole_trace: Callable[[], Any],
    shown: Sequence[Sequence[Tensor]],
    wanted: Collection[str],
    folder: Path,
    timeout: float,
) -> Iterator[Callable[[], Net]]:
    """Yields a function that waits for the net. `wanted` has the keys of the files to make."""
    run = partial(running_pnnx, folder, shown, wanted, timeout)
    if any(key in wanted for key in (*SIDE_FILES, AS_TRACED)) or not (
        narrow := narrow_weights(program)
    ):
        save_for_pnnx(whole_trace(), folder / TRACE)
        with run() as wait, sparing_a_core():
            yield wait
        return

    def net() -> Net:
        try:
            return widened(wait(), narrow)
        except Lost:
            pass
        except ExportError as error:
            if error.findings[0].code.endswith("timeout"):
                raise
        save_for_pnnx(whole_trace(), folder / TRACE)
        with run() as wait_again:  # retry: pnnx gets every weight
            return wait_again()

    save_for_pnnx(trace_program(program, example, narrow), folder / NARROW_TRACE)
    with run(NARROW_TRACE) as wait, sparing_a_core():
        if "ptpath" in wanted:
            save_for_pnnx(whole_trace(), folder / TRACE)
        yield net
