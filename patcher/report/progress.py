"""The current step and how far it is, for whoever shows them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_counts: list[Callable[[], str]] = []
watchers: list[Callable[[str], None]] = []


def step(name: str) -> None:
    for watcher in watchers:
        watcher(name)


@contextmanager
def counting(done: Callable[[], int], total: int | None = None) -> Iterator[None]:
    """`done` may be called from another thread."""
    _counts.append(count := lambda: f"{done()} of {total}" if total else f"{done()} done")
    try:
        yield
    finally:
        _counts.remove(count)


def current_count() -> str:
    return "".join(count() for count in _counts[-1:])
