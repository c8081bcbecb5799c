"""`STEM.patcher.json`: how to feed the ncnn files, and what was done to make them."""

import ast
import json
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

from patcher.errors import UsageError
from patcher.runtime.pictures import Picture
from patcher.runtime.tables import Table

FORMAT = 2  # the newest; files that need nothing of it keep format 1
STATE, NOISE, GUARD, COUNT = "state", "noise", "guard", "count"
CACHE, ENCODED, LENGTH, POSITIONS = "cache", "encoded", "length", "positions"  # of a decoder
SUFFIX = ".patcher.json"
NO_BATCH_AXIS = 233  # as ncnn and pnnx write it


@dataclass(frozen=True)
class Blob:
    name: str  # in the model
    blob: str  # in ncnn
    shape: list[int | str]  # a string is a dynamic size, or a formula of such sizes
    dtype: str  # of the blob
    model_dtype: str
    batch_axis: int | None
    range: list[int] | None = None  # of an input that indexes a table: its least and its most
    role: str | None = None  # None for the model's own; the loader looks after the rest
    # A state's next value, a noise's distribution, a guard's claim, or the padded blob whose real
    # shape a count holds.
    about: str | None = None
    initial: str | None = None  # the blob that holds a state's first value, unless that is zeros
    is_opaque: bool | None = None  # ncnn's own cache, whose layout is private
    table: Table | None = None  # for ids whose rows of this table are fed too
    largest: float | None = None  # the magnitude past which an input is refused, as NaN is then
    is_optional: bool | None = None  # zeros stand in for it, in the shape of the first input

    def shape_at(self, sizes: Mapping[str, int]) -> list[int]:
        return [n if isinstance(n, int) else int(evaluate_formula(n, sizes)) for n in self.shape]

    @property
    def batch_index(self) -> int:
        """`batch_axis` as ncnn takes it."""
        return NO_BATCH_AXIS if self.batch_axis is None else self.batch_axis


@dataclass(frozen=True)
class Manifest:
    param: str  # relative to the manifest
    bin: str
    inputs: list[Blob]
    outputs: list[Blob]
    sizes: dict[str, dict[str, int | None]] = field(default_factory=dict)  # "min" and "max"
    conditions: list[str] = field(default_factory=list)
    fp16: bool = False
    patches: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    verification: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    oldest_ncnn: str | None = None  # if an older one would load the files and be wrong
    generation: dict[str, Any] | None = None  # if this graph is a decoder that generates
    encoder: "Manifest | None" = None
    picture: Picture | None = None
    labels: list[str] | None = None  # of the classes, by number
    stem: str | None = None  # under which the files were written
    digests: dict[str, str] = field(default_factory=dict)  # by file

    @property
    def limits(self) -> list[str]:
        """All that the dynamic sizes must meet."""
        least = [f"{name} >= {ends['min'] or 1}" for name, ends in self.sizes.items()]
        most = [f"{name} <= {ends['max']}" for name, ends in self.sizes.items() if ends["max"]]
        return [*least, *most, *self.conditions]

    def write(self, path: Path) -> None:
        is_plain = not (self.generation or any(blob.role for blob in self.inputs + self.outputs))
        content = {"format": 1 if is_plain else 2, **_stored(self)}
        text = json.dumps(content, indent=2, ensure_ascii=False)
        path.write_text(text + "\n", encoding="utf-8")

    @staticmethod
    def read(path: Path) -> "Manifest":
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > FORMAT:
                raise UsageError(f"{path} has format {content['format']}: upgrade pnnx-patcher")
            return _manifest(content)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is not a pnnx-patcher manifest ({error!r})") from error


def _stored(value: Any) -> Any:
    """Without the optional keys that are not set."""
    if isinstance(value, list):
        return [_stored(each) for each in value]
    if not is_dataclass(value):
        return value
    items = ((f, getattr(value, f.name)) for f in fields(value))
    return {f.name: _stored(each) for f, each in items if not (each is None is f.default)}


def _manifest(content: dict[str, Any]) -> Manifest:
    def blob(stored: dict[str, Any]) -> Blob:
        table = Table(**stored["table"]) if "table" in stored else None
        return Blob(**{**_known(Blob, stored), "table": table})

    read: dict[str, Any] = {key: [*map(blob, content[key])] for key in ("inputs", "outputs")}
    read["encoder"] = _manifest(content["encoder"]) if "encoder" in content else None
    read["picture"] = (
        Picture(**_known(Picture, content["picture"])) if "picture" in content else None
    )
    return Manifest(**_known(Manifest, content | read))


def _known(kind: type, content: dict[str, Any]) -> dict[str, Any]:
    return {f.name: content[f.name] for f in fields(kind) if f.name in content}


_OPERATIONS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: math.pow,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.USub: operator.neg, ast.Not: operator.not_,
    ast.And: lambda *terms: all(terms), ast.Or: lambda *terms: any(terms),
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
    "abs": abs, "float": float, "max": max, "min": min, "round": round,
    "math.ceil": math.ceil, "math.floor": math.floor, "math.sqrt": math.sqrt,
    "math.trunc": math.trunc,
}  # fmt: skip


def names_in(formula: int | str) -> set[str]:
    """The dynamic sizes in it."""
    return set(re.findall(r"\bsize\d+\b", str(formula)))


@cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def evaluate_formula(formula: int | str, sizes: Mapping[str, int]) -> Any:
    """Formulas are Python arithmetic. They come from a file, so they never meet `eval`."""

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.Name(name):
                return sizes[name]
            case ast.UnaryOp(op, operand):
                return _OPERATIONS[type(op)](value(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATIONS[type(op)](value(left), value(right))
            case ast.BoolOp(op, terms):
                return _OPERATIONS[type(op)](*map(value, terms))
            case ast.Call(function, arguments, []):
                return _OPERATIONS[ast.unparse(function)](*map(value, arguments))
        raise KeyError(type(node).__name__)

    try:
        return value(_parsed(str(formula)))
    except (KeyError, SyntaxError, ArithmeticError) as error:
        raise UsageError(f"the manifest's formula {formula!r} cannot be evaluated") from error
