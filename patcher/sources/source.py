"""A model as it was loaded, with whatever came with it about its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patcher.sources.inputshape import InputShape
from patcher.sources.spec import Normalization
from patcher.sources.structure import Structure


@dataclass(frozen=True)
class Source:
    model: Any
    stem: str
    file: Path | None = None  # which a conversion must not overwrite
    inputs: Any = None
    inputs2: Any = None
    more_inputs: Sequence[Any] = ()
    traced_shapes: list[InputShape] | None = None
    form: Structure | None = None  # of the traced inputs, which may be in lists
    until: Sequence[str] = ()  # the submodules whose outputs end the model
    normalization: Normalization = field(default_factory=Normalization)
    media_files: Sequence[Path] = ()  # pictures and sounds, which give the first example its values
    optional: Sequence[str] = ()  # the inputs that the model takes for zeros if they are left out
