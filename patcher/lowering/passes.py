"""The order of the lowering passes."""

from collections.abc import Collection
from dataclasses import dataclass

from patcher.graph.ir import Program
from patcher.lowering.batch_axis import ADD_BATCH_AXIS
from patcher.lowering.batch_marks import mark_batch_axes
from patcher.lowering.blobs import separate_outputs, shape_outputs
from patcher.lowering.dtypes import make_float
from patcher.lowering.fusions import FUSE, NOT_FUSED
from patcher.lowering.global_pooling import average_where_axis_matters
from patcher.lowering.loops import recurrences
from patcher.lowering.operators import Handlers, Lowerer, applied_rules, unconverted
from patcher.lowering.ranks import LIMIT_RANKS
from patcher.lowering.rules import load_rules
from patcher.lowering.special_values import poles_handled
from patcher.report.findings import Finding
from patcher.report.summary import AppliedPatch


@dataclass(frozen=True)
class Lowering:
    """`program` is fit to emit only if there are no findings."""

    program: Program
    applied: list[AppliedPatch]
    findings: list[Finding]


def lower(program: Program, disabled: Collection[str] = ()) -> Lowering:
    load_rules()
    scans = 0
    if recurrences.NAME not in disabled:
        program, scans = recurrences.replace_recurrences(program)
    program = Lowerer(program, disabled, {}).run()
    applied = [AppliedPatch(recurrences.NAME, recurrences.WHY, scans)] if scans else []
    applied += applied_rules(program)
    if findings := unconverted(program):
        return Lowering(program, applied, findings)

    def rewrite(program: Program, handlers: Handlers) -> Program:
        lowerer = Lowerer(program, disabled, handlers)
        with poles_handled():  # by the first pass
            program = lowerer.run()
        applied.extend(AppliedPatch(NOT_FUSED, *each) for each in lowerer.declined.items())
        findings.extend(unconverted(program))
        return program

    program = rewrite(program, FUSE)
    program = make_float(program, rewrite)
    program = shape_outputs(program)
    program = rewrite(program, LIMIT_RANKS)
    program = rewrite(program, ADD_BATCH_AXIS)
    program = average_where_axis_matters(program)
    program = separate_outputs(program)
    program = mark_batch_axes(program)
    return Lowering(program, applied, findings)
