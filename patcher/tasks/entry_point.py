"""One function of a model that becomes one ncnn graph."""

from dataclasses import dataclass

from patcher.sources.subject import Subject


@dataclass(frozen=True)
class EntryPoint:
    name: str
    subject: Subject  # the function, with its examples and sizes
