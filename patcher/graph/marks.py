"""Marks the calls that do one kind of work, which their operators alone would not tell."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

current_work = ContextVar("work", default="")


@contextmanager
def marked(work: str) -> Iterator[None]:
    """The calls in the block, and the layers that are made of them, count as this work."""
    token = current_work.set(work)
    try:
        yield
    finally:
        current_work.reset(token)
