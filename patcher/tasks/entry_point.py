"""One function of a model that becomes one ncnn graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from patcher.net.net import Net
from patcher.sources.spec import ExportSpec
from patcher.sources.subject import Subject


@dataclass(frozen=True)
class EntryPoint:
    name: str
    subject: Subject  # the function, with its examples and sizes
    state: Mapping[str, str] = field(default_factory=dict)  # each input with its next value
    takes_random_inputs: bool = True  # else only its examples are typical, and are its trials
    in_float: Callable[[Net], Net] = lambda net: net  # a pass that suits how it is called

    def adjusted(self, spec: ExportSpec) -> ExportSpec:
        return replace(spec, task=None, state={**spec.state, **self.state})
