"""An ONNX file as a model to convert."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from patcher.errors import UsageError
from patcher.graph.ir import leaves, map_leaves
from patcher.onnx.advice import reworded
from patcher.onnx.choices import RUN, Run
from patcher.onnx.files import Session, scans_in
from patcher.onnx.integer_operators import spell_out_integer_operators
from patcher.onnx.noise import noise_input, with_noise_as_inputs
from patcher.onnx.replay import prepare, replay
from patcher.onnx.steps import Plan
from patcher.onnx.trial_runs import make_choices
from patcher.onnx.unrounding import roundings, without_roundings
from patcher.plugins import REFERENCE_NOTES, SCAN_REFERENCE
from patcher.precision.quantize.quality import noise_share
from patcher.report.findings import Finding, Origin
from patcher.sources.subject import ForeignModel, Subject

# About one rounding in 100,000 is tipped by the last bit, and verification makes many runs.
_MOST_ROUNDED = 20_000


class _Forms:
    """Kept apart from the module, on which a new attribute would pass for state."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._sessions: dict[Any, Session] = {}

    @cached_property
    def spelt_out(self) -> ir.Model:
        return spell_out_integer_operators(self._model)

    @cached_property
    def plan(self) -> Plan:
        return prepare(self.spelt_out.graph)

    def session(self, draws: tuple[str, ...] = ()) -> Session:
        if draws not in self._sessions:
            self._sessions[draws] = Session(with_noise_as_inputs(self._model, draws))
        return self._sessions[draws]


class OnnxModel(ForeignModel):
    """Calling it runs onnxruntime. Capture replays `model` in PyTorch instead."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__()
        self.model, self._forms = model, _Forms(model)
        self.names = [str(value.name) for value in model.graph.inputs]

    def open(self) -> None:
        """Raises if onnxruntime cannot load the file."""
        self._forms.session()

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        if len(args) + len(kwargs) != len(self.names) or given.keys() != set(self.names):
            raise UsageError(f"the model takes {', '.join(self.names)}")
        return {name: given[name] for name in self.names}

    def feed(self, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        return {
            name: tensors[name].numpy().astype((value.dtype or ir.DataType.FLOAT).numpy())
            for name, value in zip(self.names, self.model.graph.inputs, strict=True)
        }

    def replay(self, at: Callable[[Origin | None], None], *args: Any, **kwargs: Any) -> Any:
        return replay(self._forms.plan, list(self.by_name(args, kwargs).values()), at)

    def forward(self, *inputs: Tensor, **named: Tensor) -> dict[str, Any]:
        if (notes := REFERENCE_NOTES.get()) is not None and scans_in(self.model):
            notes.add(SCAN_REFERENCE)
        given = self.by_name(inputs, named)
        if run := RUN.get():
            return self._as_chosen(run, given)
        return map_leaves(np.ndarray, torch.from_numpy, self._forms.session()(self.feed(given)))

    def _as_chosen(self, run: Run, given: dict[str, Tensor]) -> dict[str, Any]:
        """A replay gives the noise, and checks the assumptions. The values are onnxruntime's."""
        self.replay(lambda origin: None, **given)
        for claim in (claim for claim, flag in run.broken.items() if flag):
            raise ValueError(f"the files would assume that {claim}")
        noise = {noise_input(name): x.float().numpy() for name, x in run.drawn.items()}
        results = self._forms.session(tuple(run.drawn))(self.feed(given) | noise)
        return map_leaves(np.ndarray, torch.from_numpy, results)

    def fitted(self, subject: Subject) -> Subject:
        calls = [self.by_name(*subject.arguments.call(example)) for example in subject.examples]
        if (model := self._unrounded(calls)) is not self:
            subject = _standing_in(subject, model, calls[0])
        choices = make_choices(model._forms.plan, [list(call.values()) for call in calls])
        return subject.extended(choices) if choices else subject

    def _unrounded(self, calls: list[dict[str, Tensor]]) -> "OnnxModel":
        spelt_out = self._forms.spelt_out
        if not (names := [str(node.outputs[0].name) for node in roundings(spelt_out)]):
            return self
        shown = Session(spelt_out, names)
        results = [shown(self.feed(call)) for call in calls]
        if max(sum(each[name].size for name in names) for each in results) <= _MOST_ROUNDED:
            return self
        return OnnxModel(without_roundings(spelt_out))

    def reworded(self, finding: Finding) -> Finding:
        return reworded(finding, self._forms.spelt_out)


def _standing_in(subject: Subject, unrounded: OnnxModel, call: dict[str, Tensor]) -> Subject:
    pairs = list(zip(leaves(unrounded(**call)), leaves(subject.function(**call)), strict=True))
    gap = max(_distance(rounded, exact) for exact, rounded in pairs)
    subject = subject.computed_by(unrounded)
    subject.reference_notes.add(
        "the float net's activations are not rounded to integers, in ncnn or in onnxruntime as the "
        f"reference; on the example that changes the file's outputs by {gap:.2g} of their scale"
    )
    alike = [(a.numpy(), b.numpy()) for a, b in pairs if a.shape == b.shape and a.numel()]
    subject.rounding_noise = max((float(noise_share(*pair)) for pair in alike), default=0)
    return subject


def _distance(a: Tensor, b: Tensor) -> float:
    if a.shape != b.shape or not a.numel():
        return 0 if a.shape == b.shape else 1
    return float((a.double() - b.double()).abs().max() / (a.double().abs().max() or 1))
