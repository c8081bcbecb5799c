"""Turns assumptions about values into outputs, which the runtime checks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from patcher.graph.builder import GraphBuilder
from patcher.graph.ir import Program, constant_of, type_of
from patcher.graph.recorder import Recorder
from patcher.interface.assumptions import Assumption
from patcher.lowering.passes import Lowering, lower
from patcher.report.findings import Finding, Origin
from patcher.runtime.manifest import GUARD
from patcher.sources.extras import Extra
from patcher.toolchain.emit import assert_last_outputs
from patcher.torch_private import whole_operators
from patcher.verify.trials import Trial


@dataclass(frozen=True)
class Guard:
    """All the places that make one claim on one line."""

    claim: str
    origin: Origin
    assumptions: list[Assumption]

    @property
    def about(self) -> str:
        where = self.origin.location or self.origin.place
        source = f": {self.origin.source}" if self.origin.source else ""
        return f"{self.claim}, at {where}{source}" if where else self.claim


@dataclass(frozen=True)
class Guards:
    """On every trial, each guard must give false."""

    guards: Sequence[Guard]

    @staticmethod
    def of(assumptions: Sequence[Assumption]) -> "Guards":
        grouped = defaultdict(list)
        for each in assumptions:
            grouped[each.claim, each.origin.file, each.origin.line].append(each)
        return Guards([Guard(group[0].claim, group[0].origin, group) for group in grouped.values()])

    inputs = ()

    @property
    def outputs(self) -> list[Extra]:
        return [Extra(f"guard.{n}", GUARD, guard.about) for n, guard in enumerate(self.guards)]

    @contextmanager
    def around_call(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        yield [torch.tensor([False]) for _ in self.guards]

    def expected_of(self, trials: Sequence[Trial]) -> list[Trial]:
        """The trials, which were made before the guards, with the guards' outputs."""
        flags = [np.array([False]) for _ in self.guards]
        return [replace(trial, expected=[*trial.expected, *flags]) for trial in trials]

    def add_to(self, program: Program) -> None:
        output, flags = program.graph.output_node(), []
        with program.graph.inserting_before(output), whole_operators():
            for guard in self.guards:
                builder = GraphBuilder(lambda origin=guard.origin: origin, program.graph)  # type: ignore[misc]
                recorder = Recorder(builder, program.sizes, fake=True)
                parts = [_flag(each, recorder) for each in guard.assumptions]
                with recorder:
                    flags.append(recorder.node(reduce(torch.logical_or, parts).reshape(1)))
        output.args = ([*program.outputs, *flags],)

    def remove_from(self, program: Program) -> None:
        program.graph.output_node().args = (program.outputs[: -len(self.guards)],)


def lower_with_guards(
    program: Program, assumptions: Sequence[Assumption], disable: Sequence[str], has_loader: bool
) -> tuple[Lowering, Guards, list[Finding]]:
    """The guards are added to `program` too. Without a loader, the graph checks them itself."""
    guards, first, findings = Guards.of(assumptions), len(program.outputs), []
    guards.add_to(program)
    lowering = lower(program, disable)
    for number, guard in enumerate(() if lowering.findings else guards.guards):
        check = f"the runtime refuses other inputs; without it, check that out{first + number} is 0"
        if not has_loader:
            check = "other inputs raise an error; only `patcher.export` keeps that check in ncnn"
        message = f"the files assume that {guard.claim}"
        findings.append(Finding("guard", message, "warning", guard.origin, next=check))
    if has_loader or not guards.guards:
        return lowering, guards, findings
    guards.remove_from(program)
    assert_last_outputs(lowering.program, [guard.about for guard in guards.guards])
    return lowering, Guards([]), findings


def with_guard_findings(known: Sequence[Finding], guards: Sequence[Finding]) -> list[Finding]:
    """A frozen value has its own warning already, which only gains the guard's advice."""
    findings = list(known)
    for guard in guards:
        keys = [(x.code, x.origin, x.next) for x in findings]
        if (key := ("frozen-value", guard.origin, "")) in keys:
            findings[keys.index(key)] = replace(findings[keys.index(key)], next=guard.next)
        else:
            findings.append(guard)
    return findings


def _flag(assumption: Assumption, recorder: Recorder) -> Tensor:
    operands = [
        recorder.track(recorder.sizes.fake(type_of(node)), node) if value is None else value
        for node in assumption.operands
        for value in [constant_of(node)]
    ]
    with recorder:
        return assumption.is_broken(*operands).any()
