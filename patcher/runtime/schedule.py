"""Methods, which say how a bundle's graphs are run. They do no arithmetic on tensors.

Steps hand named values to one another. A graph takes and gives them under the names of its blobs.
"""

from dataclasses import dataclass, field
from typing import Any

FORWARD, GENERATE = "forward", "generate"  # the names of methods
TOKENS_A_CALL = 128  # of a prompt, which bounds the memory that attention takes


@dataclass(frozen=True)
class Call:
    graph: str


@dataclass(frozen=True)
class Host:
    """Runs one of the interpreter's own functions on values, and then on constants."""

    function: str
    takes: list[str]
    gives: list[str]
    constants: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Repeat:
    steps: list["Step"]
    until: str  # a value that the steps set


Step = Call | Host | Repeat


@dataclass(frozen=True)
class Method:
    inputs: list[str]
    outputs: list[str]
    steps: list[Step]


def step_from(stored: dict[str, Any]) -> Step:
    if "until" in stored:
        return Repeat([*map(step_from, stored["steps"])], stored["until"])
    return Call(**stored) if "graph" in stored else Host(**stored)


def first_call(steps: list[Step]) -> Call:
    step = next(step for step in steps if not isinstance(step, Host))
    return step if isinstance(step, Call) else first_call(step.steps)


def generating(tokens_a_call: int | None, source: str | None) -> Method:
    """With no `tokens_a_call`, each call reads the whole text. `source` is an encoder's input."""
    fed = ["input_ids", "position_ids", "seen", "is_read"]
    read = Repeat([Host("unread_ids", ["text"], fed, [tokens_a_call]), Call("decoder")], "is_read")
    loop = Repeat([read, Host("extend", ["text", "logits"], ["is_over"])], "is_over")
    if source:
        return Method(["text", source], ["text"], [Call("encoder"), loop])
    return Method(["text"], ["text"], [loop])
