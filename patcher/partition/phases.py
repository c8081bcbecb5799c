"""Finds where a tape turns the last bit of a value into a whole swing of a phase.

That happens in the sine of a running sum, and in the angle of a complex number. A graph that starts
there gets that value as an exact input, so it can be verified like any other.
"""

from collections.abc import Collection, Sequence

from patcher.partition.tape import Op, Value

_WAVES, _ANGLES = ("sin", "cos", "polar"), ("angle", "atan2", "arctan2")


def phase_turns(ops: Sequence[Op], layers: Collection[Op]) -> set[Op]:
    """`layers` are the operations with large weights."""
    running, turns = set[Value](), set[Op]()
    for op in (op for op in ops if not op.is_on_host and op not in layers):
        follows_a_sum = not running.isdisjoint(op.reads())
        if op.name in _ANGLES or (op.name in _WAVES and follows_a_sum):
            turns.add(op)
        elif follows_a_sum or (op.name == "cumsum" and op.gives[0].dtype.is_floating_point):
            running.update(op.gives)
    return turns


def leading_to(turns: Collection[Op], ops: Sequence[Op], layers: Collection[Op]) -> set[Op]:
    """The turns, and what makes their operands since the last layers. It all needs fp32."""
    needed, found = set[object](), set[Op]()
    for op in reversed(ops):
        if op in turns or not (op.is_on_host or op in layers or needed.isdisjoint(op.gives)):
            found.add(op)
            needed.update(op.reads())
    return found
