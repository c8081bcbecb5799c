"""Tells running out of memory from a fault in the model or in this package."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from patcher.errors import UsageError, summarize

NO_MEMORY = re.compile(r"can't allocate memory|not enough memory|bad_alloc|MemoryError")
LESS_MEMORY = "use smaller inputs, or a machine with more memory"


def raise_if_out_of_memory(error: BaseException | None) -> None:
    if error and (isinstance(error, MemoryError) or NO_MEMORY.search(str(error))):
        raise UsageError(f"memory ran out: {LESS_MEMORY} ({summarize(error)})") from error


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise
