"""The plain task: the model as it is called."""

from patcher.sources.subject import Subject
from patcher.tasks.entry_point import EntryPoint


def entry_points(subject: Subject) -> list[EntryPoint]:
    return [EntryPoint("forward", subject)]
