"""Methods, which say how a bundle's graphs are run. They do no arithmetic on tensors.

Steps hand named values to one another. Where a step takes a value, a string is its name, and
anything else stands for itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

FORWARD, GENERATE, LOG_MEL = "forward", "generate", "log_mel"  # the names of methods
TOKENS_A_CALL = 128  # of a prompt, which bounds the memory that attention takes


Operand = str | int | float | None


@dataclass(frozen=True)
class Call:
    """Without `takes` and `gives`, the values have the names of the graph's blobs."""

    graph: str
    takes: list[Operand] | None = None
    gives: list[str] | None = None


@dataclass(frozen=True)
class Host:
    """Runs one of the interpreter's own functions on values, and then on constants."""

    function: str
    takes: list[Operand]
    gives: list[str]
    constants: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Repeat:
    """Runs its steps so many `times`, or `until` they have set a value."""

    steps: list["Step"]
    until: str | None = None
    times: Operand = None
    index: str | None = None  # takes the number of the round, from 0
    table: dict[str, str] | None = None  # each value takes the round's row of a stored array
    carried: dict[str, list[Operand]] | None = None  # each with its first value and its next
    gathered: dict[str, list[str]] | None = None  # each list grows by these values in every round


@dataclass(frozen=True)
class Either:
    """Tries each path from its start, until one meets all that it requires."""

    paths: list[list["Step"]]


Step = Call | Host | Repeat | Either


@dataclass(frozen=True)
class Argument:
    """Of a pipeline. One that is inside a tuple or a dict has a dotted name."""

    name: str
    dtype: str  # of an array, or "number", "text" or "choice"
    shape: list[int | str] | None = None  # a string is a size that may vary
    choices: list[Any] | None = None
    default: list[Any] | None = None  # holds the value that it has if it is left out


@dataclass(frozen=True)
class Method:
    inputs: list[str]
    outputs: list[str]
    steps: list[Step]
    arguments: list[Argument] | None = None  # for a pipeline, whose graphs take other values


def method_from(stored: dict[str, Any]) -> Method:
    given = stored.get("arguments")
    arguments = None if given is None else [Argument(**each) for each in given]
    return Method(stored["inputs"], stored["outputs"], _steps_from(stored["steps"]), arguments)


def _steps_from(stored: list[dict[str, Any]]) -> list[Step]:
    def step(each: dict[str, Any]) -> Step:
        if "paths" in each:
            return Either([*map(_steps_from, each["paths"])])
        if "steps" in each:
            return replace(Repeat(**each), steps=_steps_from(each["steps"]))
        return Call(**each) if "graph" in each else Host(**each)

    return [*map(step, stored)]


def calls_in(steps: Sequence[Step]) -> Iterator[Call]:
    for step in steps:
        match step:
            case Call():
                yield step
            case Repeat(body):
                yield from calls_in(body)
            case Either(paths):
                yield from calls_in([each for path in paths for each in path])


def generating(fed: list[str], tokens_a_call: int | None, source: str | None) -> Method:
    """`fed` are the decoder's inputs that follow from the text, and `source` is an encoder's input.

    With no `tokens_a_call`, each call reads the whole text.
    """
    unread = Host("unread", ["text"], [*fed, "is_read"], [tokens_a_call])
    read = Repeat([unread, Call("decoder")], "is_read")
    loop = Repeat([read, Host("extend", ["text", "logits"], ["is_over"])], "is_over")
    if source:
        return Method(["text", source], ["text"], [Call("encoder"), loop])
    return Method(["text"], ["text"], [loop])
