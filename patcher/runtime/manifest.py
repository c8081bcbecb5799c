"""`STEM.patcher.json`: how to feed the ncnn files, and what was done to make them."""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from .errors import UsageError
from .formulas import evaluate_formula
from .migration import migrated
from .packing import INFINITE, digest_of_checked
from .pictures import Picture
from .schedule import FORWARD, Call, Method, calls_in, method_from
from .shortcuts import Shortcut
from .tables import Table

FORMAT = 3
STATE, NOISE, GUARD, COUNT = "state", "noise", "guard", "count"
CACHE, ENCODED, LENGTH, POSITIONS = "cache", "encoded", "length", "positions"  # of a decoder
ATTACHED, IS_ATTACHED, MARKS = "attached", "is_attached", "marks"  # of one that takes pictures
FED_BY_TEXT = POSITIONS, LENGTH, ATTACHED, IS_ATTACHED, MARKS
SUFFIX = ".patcher.json"
CONSTANTS = "constants"  # the asset that holds a pipeline's tables
RECORDS = "patches", "warnings", "verification", "modules", "versions", "stem"  # which no run reads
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
    if_empty: dict[str, str] | None = None  # then these blobs are fed instead, each from another
    window: int | None = None  # of a cache or its length: it needs only so many earlier tokens

    def shape_at(self, sizes: Mapping[str, int]) -> list[int]:
        return [n if isinstance(n, int) else int(evaluate_formula(n, sizes)) for n in self.shape]

    @property
    def batch_index(self) -> int:
        """`batch_axis` as ncnn takes it."""
        return NO_BATCH_AXIS if self.batch_axis is None else self.batch_axis


@dataclass(frozen=True)
class Ports:
    """What one graph takes and gives, and where its files are."""

    name: str
    param: str  # relative to the manifest
    bin: str
    inputs: list[Blob]
    outputs: list[Blob]
    sizes: dict[str, dict[str, int | None]] = field(default_factory=dict)  # "min" and "max"
    conditions: list[str] = field(default_factory=list)
    oldest_ncnn: str | None = None  # if an older one would load the files and be wrong
    shortcuts: list[Shortcut] | None = None
    widened: list[list[int]] | None = None  # each 4-bit matrix's offset in the .bin, rows and width

    @property
    def limits(self) -> list[str]:
        """All that the dynamic sizes must meet."""
        least = [f"{name} >= {ends['min']}" for name, ends in self.sizes.items() if ends["min"]]
        most = [f"{name} <= {ends['max']}" for name, ends in self.sizes.items() if ends["max"]]
        return [*least, *most, *self.conditions]

    @property
    def as_method(self) -> dict[str, Method]:
        """The one method of a bundle that is this graph alone."""
        own = ([x.name for x in blobs if not x.role] for blobs in (self.inputs, self.outputs))
        return {FORWARD: Method(next(own), next(own), [Call(self.name)])}


@dataclass(frozen=True)
class Manifest:
    """The first graph's fields also read as the manifest's own, as they stand in the file."""

    graphs: list[Ports]
    methods: dict[str, Method]
    assets: dict[str, str] = field(default_factory=dict)  # further files, such as a tokenizer
    generation: dict[str, Any] | None = None  # the settings of the method `generate`
    constants: dict[str, dict[str, Any]] | None = None  # each with its offset, shape and dtype
    picture: Picture | None = None
    sound: dict[str, Any] | None = None  # the `rate` of its samples, and if it `is_normalized`
    text: dict[str, Any] | None = None  # the `pad_id`, for a model that has a tokenizer
    labels: list[str] | None = None  # of the classes, by number
    probes: dict[str, list[dict[str, Any]]] | None = None  # texts with their ids, by tokenizer
    fp16: bool = False
    patches: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    verification: dict[str, Any] = field(default_factory=dict)
    modules: dict[str, dict[str, str]] | None = None  # of each graph's layers, in PyTorch
    versions: dict[str, str] = field(default_factory=dict)
    stem: str | None = None  # under which the files were written
    digests: dict[str, str] = field(default_factory=dict)  # by file

    def __getattr__(self, name: str) -> Any:
        if name not in Ports.__annotations__:
            raise AttributeError(name)
        return getattr(self.graphs[0], name)

    @property
    def method_name(self) -> str:
        return next(iter(self.methods))

    @property
    def is_pipeline(self) -> bool:
        return self.methods[self.method_name].arguments is not None

    @property
    def first_called(self) -> Ports:
        """The graph that takes the user's input."""
        call = next(calls_in(self.methods[self.method_name].steps))
        return next(graph for graph in self.graphs if graph.name == call.graph)

    @property
    def files(self) -> list[str]:
        return [*(x for g in self.graphs for x in (g.param, g.bin)), *self.assets.values()]

    def as_stored(self) -> dict[str, Any]:
        content = _stored(self)
        first, *content["graphs"] = content["graphs"]
        content = {"format": FORMAT, **first, **content}
        content["checked"] = [key for key in content if key not in RECORDS]
        return content | {"digest": digest_of_checked(content)}

    def write(self, path: Path) -> None:
        text = json.dumps(self.as_stored(), indent=2, ensure_ascii=False)
        path.write_text(text + "\n", encoding="utf-8")

    @staticmethod
    def read(path: Path) -> "Manifest":
        try:
            content = json.loads(path.read_bytes(), object_hook=_with_infinities)
            if content["format"] > FORMAT:
                raise UsageError(f"{path} has format {content['format']}: upgrade pnnx-patcher")
            if "digest" in content and content["digest"] != digest_of_checked(content):
                raise UsageError(
                    f"{path} is damaged or edited; to keep an edit, remove its key `digest`"
                )
            return _manifest(content if content["format"] == FORMAT else migrated(content))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
            raise UsageError(f"{path} is not a pnnx-patcher manifest ({error!r})") from error


def _stored(value: Any) -> Any:
    """Without the optional keys that are not set."""
    if isinstance(value, float) and not math.isfinite(value):
        return {INFINITE: str(value)}
    if isinstance(value, list | tuple):
        return [_stored(each) for each in value]
    if isinstance(value, dict):
        return {key: _stored(each) for key, each in value.items()}
    if not is_dataclass(value):
        return value
    items = ((f, getattr(value, f.name)) for f in fields(value))
    return {f.name: _stored(each) for f, each in items if not (each is None is f.default)}


def _with_infinities(stored: dict[str, Any]) -> Any:
    return float(stored[INFINITE]) if INFINITE in stored else stored


def _manifest(content: dict[str, Any]) -> Manifest:
    def blob(stored: dict[str, Any]) -> Blob:
        table = Table(**stored["table"]) if "table" in stored else None
        return _made(Blob, stored, table=table)

    def ports(stored: dict[str, Any]) -> Ports:
        blobs = {x: [*map(blob, stored[x])] for x in ("inputs", "outputs")}
        shortcuts = [Shortcut(**each) for each in stored.get("shortcuts", ())]
        return _made(Ports, stored, **blobs, shortcuts=shortcuts or None)

    graphs = [*map(ports, (content, *content.get("graphs", ())))]
    methods = {name: method_from(method) for name, method in content["methods"].items()}
    picture = _made(Picture, content["picture"]) if "picture" in content else None
    return _made(Manifest, content, graphs=graphs, methods=methods, picture=picture)


def _made(kind: Any, stored: dict[str, Any], **read: Any) -> Any:
    """A key that a later release adds is passed over."""
    return kind(**{f.name: stored[f.name] for f in fields(kind) if f.name in stored} | read)
