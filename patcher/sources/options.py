"""Every option, declared once for Python, the command line and pyproject.toml."""

import ast
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import wraps
from pathlib import Path
from typing import Any

from patcher.errors import UsageError
from patcher.sources.inputshape import SizeLimits
from patcher.sources.spec import CaptureOptions, Normalization, Quantization, Tolerances

PIPELINE = "pipeline"


def names_in(given: str | Iterable[str]) -> tuple[str, ...]:
    items = [given] if isinstance(given, str) else given
    return tuple(name.strip() for item in items for name in str(item).split(","))


def _pairs(given: Any) -> Any:
    """The command line gives a list of KEY=VALUE."""
    is_words = isinstance(given, list) and all(isinstance(word, str) for word in given)
    return dict(word.partition("=")[::2] for word in given) if is_words else given


def _literal(value: Any) -> Any:
    """A number, a list, True, False or None, where the text is one."""
    try:
        return ast.literal_eval(value.capitalize()) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        return value


def _state(given: Any) -> Mapping[str, str]:
    is_words = isinstance(given, list) and all(isinstance(word, str) for word in given)
    pairs = _pairs([*names_in(given)]) if is_words else given
    if not isinstance(pairs, Mapping) or not all(type(x) is str for x in (*pairs, *pairs.values())):
        raise UsageError(f"state must map input names to output names, not {given!r:.60}")
    if "" in pairs.values():
        raise UsageError("--state takes an input and an output, as in --state h=h_next")
    return pairs


def _choices(given: Any) -> Mapping[str, list[Any]]:
    """The command line gives NAME=A,B,C."""

    def values(listed: Any) -> list[Any]:
        items = [*map(_literal, names_in(listed))] if isinstance(listed, str) else listed
        items = [*items] if isinstance(items, list | tuple | range) else []
        if not items or not all(
            isinstance(x, bool | int | float | str | None) and x != "" for x in items
        ):
            raise UsageError(
                f"choices takes lists of plain values, as in steps=4,8, not {listed!r:.60}"
            )
        return items

    if not isinstance(pairs := _pairs(given), Mapping):
        raise UsageError(f"choices must map arguments to lists of values, not {given!r:.60}")
    return {name: values(listed) for name, listed in pairs.items()}


@dataclass(frozen=True)
class Kind:
    on_command_line: Any
    in_toml: tuple[type, ...]
    words: str  # as in "it must be WORDS"
    read: Callable[[Any], Any] = lambda given: given


_SWITCH = Kind(bool, (bool,), "true or false")
_TEXT = Kind(str, (str,), "a string")
_PATH = Kind(Path, (str,), "a string", Path)
_DATA = Kind(Path, (str,), "a string")  # from Python, also the samples themselves
_NUMBER = Kind(float, (int, float), "a number")
_COUNT = Kind(int, (int,), "a whole number")
_LARGE_COUNT = Kind(int, (int, float), "a number")
_NUMBERS = Kind(str, (list, str, float, int), "numbers")
_NAMES = Kind(list[str], (str, list), "a name or a list of names", names_in)
_PAIRS = Kind(list[str], (dict,), "a table", _pairs)
_STATE = Kind(list[str], (dict,), "a table", _state)
_CHOICES = Kind(list[str], (dict,), "a table", _choices)
_SETTINGS = Kind(
    list[str], (dict,), "a table", lambda x: {k: _literal(v) for k, v in _pairs(x).items()}
)


def _option(kind: Kind, metavar: str, text: str, default: Any = None, short: str = "") -> Any:
    about = {"kind": kind, "metavar": metavar or None, "help": text, "short": short}
    return field(default_factory=lambda: default, metadata=about)


@dataclass(frozen=True)
class Options:
    output: Path | None = _option(
        _PATH,
        "DIR",
        "Write the files here. By default they go beside a model file, or else in this folder.",
        short="-o",
    )
    onnx: bool = _option(
        _SWITCH, "", "Also write STEM.patched.onnx, verified in onnxruntime.", False
    )
    cpp: bool = _option(_SWITCH, "", "Also write the C++ runtime, a header and a program.", False)
    task: str | None = _option(
        _TEXT, "generate|pipeline", "Export a model with its cache, or any function."
    )
    choices: Mapping[str, list[Any]] = _option(
        _CHOICES, "ARG=A,B", "Further values of a pipeline's argument, as in steps=4,8.", {}
    )
    generation: Mapping[str, Any] = _option(
        _SETTINGS, "KEY=VALUE", "Change the generation config, as in num_beams=1.", {}
    )
    state: Mapping[str, str] = _option(
        _STATE, "IN=OUT", "Feed that output to that input in the next call.", {}
    )
    until: tuple[str, ...] = _option(_NAMES, "MODULE", "End the model at these submodules.", ())
    max_count: int | None = _option(_COUNT, "N", "The bound on a size that follows values.")
    profile: bool = _option(
        _SWITCH, "", "Show ncnn's time by kind of work, module and layer, on one thread.", False
    )
    quantize: str | None = _option(_TEXT, "int8|int4", "Quantise the weights.")
    calibration: Any = _option(_DATA, "PATH", "A folder of images or sounds, a text or an .npz.")
    max_loss: float | None = _option(_NUMBER, "X", "Allow X times the usual loss from quantising.")
    mean: Any = _option(
        _NUMBERS, "R,G,B", "The mean of the model's pictures, for pixels from 0 to 1."
    )
    std: Any = _option(_NUMBERS, "R,G,B", "The standard deviation of the model's pictures.")
    target: tuple[str, ...] = _option(_NAMES, "NAME", "Check for a device, such as ncnn-arm.", ())
    limit: Mapping[str, Any] = _option(
        _PAIRS, "KEY=VALUE", "Change a target's limit, as in image_width=8192.", {}
    )
    report: Path | None = _option(
        _PATH, "FILE.html", "Also write the result as a page, after a failure too."
    )
    tolerance: float | None = _option(
        _NUMBER, "X", "The error allowed, as a share of each output's scale."
    )
    repeat: int | None = _option(
        _COUNT,
        "N",
        "Run N times on one thread and on four. By default 3 for verify and on devices.",
    )
    timeout: float = _option(_NUMBER, "S", "Seconds for each run of pnnx or ncnn.", 1800.0)
    disable: tuple[str, ...] = _option(_NAMES, "NAME", "Turn off a patch.", ())
    max_elements: int = _option(
        _LARGE_COUNT, "N", "The most elements of an inputshape.", SizeLimits().elements
    )
    max_rank: int = _option(_COUNT, "N", "The most axes of an inputshape.", SizeLimits().rank)
    trust_remote_code: bool = _option(_SWITCH, "", "Let an hf: model run its own code.", False)
    fp16: bool = True  # which is one of pnnx's own arguments
    has_own_paths: bool = False  # pnnx's arguments say where some of one graph's files go

    @staticmethod
    def of(**given: Any) -> "Options":
        """From values as users write them. None leaves an option as it is by default."""
        readers: Any = {name: about["kind"].read for name, about in DECLARED.items()}
        readers |= dict.fromkeys(("fp16", "has_own_paths"), bool)
        return Options(**{name: readers[name](x) for name, x in given.items() if x is not None})

    def __post_init__(self) -> None:
        for name, value in (("tolerance", self.tolerance), ("timeout", self.timeout)):
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise UsageError(f"{name} must be a finite number that is not negative: {value!r}")
        if self.max_count is not None and not (type(self.max_count) is int and self.max_count > 0):
            raise UsageError(f"max_count must be a whole number above 0, not {self.max_count!r}")
        if self.repeat and self.repeat < 2:
            raise UsageError(f"repeat must be 0, or a number of runs from 2 on, not {self.repeat}")
        if self.choices and self.task != PIPELINE:
            raise UsageError("choices has no effect without task=pipeline")
        if self.generation and self.task in (None, PIPELINE):
            raise UsageError("generation has no effect without task=generate")
        _ = self.quantization, self.normalization  # which check their own

    @property
    def capture(self) -> CaptureOptions:
        return CaptureOptions(self.disable, self.max_count)

    @property
    def tolerances(self) -> Tolerances:
        return Tolerances(self.fp16, self.tolerance)

    @property
    def quantization(self) -> Quantization | None:
        return Quantization.of(self.quantize, self.calibration, self.max_loss)

    @property
    def normalization(self) -> Normalization:
        return Normalization.of(self.mean, self.std)


DECLARED = {each.name: each.metadata for each in fields(Options) if each.metadata}


def taking(
    names: str, annotation_of: Callable[[str], Any] = Options.__annotations__.get
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives a function these options as keywords, in place of its `**given`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        own, kind = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter(name, kind, default=None, annotation=annotation_of(name))
            for name in names.split()
        ]
        signature = own.replace(parameters=[*[*own.parameters.values()][:-1], *added])

        @wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            signature.bind(*args, **kwargs)
            return function(*args, **kwargs)

        vars(checked)["__signature__"] = signature
        return checked

    return decorate
