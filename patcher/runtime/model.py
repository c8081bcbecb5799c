"""What `load` gives for a model that is simply called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import UsageError
from .interpreter import Interpreter
from .manifest import STATE, Manifest
from .noise import Random
from .schedule import FORWARD


@dataclass(frozen=True)
class Loaded:
    """A bundle in memory."""

    manifest: Manifest
    engines: Mapping[str, Any]
    assets: Mapping[str, bytes]
    random: Random
    constants: Mapping[str, np.ndarray]
    is_lazy: bool  # a graph is in memory only while a call still needs it


class NcnnModel:
    """Call it with arrays, by position or by name. It returns the outputs by name."""

    def __init__(self, loaded: Loaded) -> None:
        self.loaded, self.manifest = loaded, loaded.manifest
        self._method = self.manifest.methods[FORWARD]
        self.reset()

    def __call__(self, /, *arrays: Any, **named: Any) -> dict[str, np.ndarray]:
        names = self._method.inputs
        given = dict(zip(names, arrays, strict=False))
        is_repeated = len(arrays) > len(names) or given.keys() & named.keys()
        given.update(named)
        for blob in (blob for blob in self.manifest.inputs if blob.is_optional):
            given.setdefault(blob.name, np.zeros(np.shape(given.get(names[0], 0)), blob.dtype))
        if is_repeated or given.keys() != set(names):
            raise UsageError(
                f"the model takes {', '.join(names)}; got {len(arrays)} by position and "
                f"{', '.join(named) or 'none'} by name"
            )
        values = self._interpreter.run(self._method, given)
        own = (blob for blob in self.manifest.outputs if blob.name in self._method.outputs)
        return {x.name: np.asarray(values[x.name]).astype(x.model_dtype, copy=False) for x in own}

    def reset(self) -> None:
        """Puts the state back as it was before the first call."""
        self._interpreter = Interpreter(self.loaded.engines)

    def replay(self, arrays: Sequence[np.ndarray], is_raw: bool) -> list[np.ndarray]:
        """For the proof: every output. Unless the call is raw, any state in `arrays` is ignored."""
        blobs = self.manifest.inputs
        blobs = blobs if len(arrays) == len(blobs) else [x for x in blobs if x.role != STATE]
        pairs = zip(blobs, arrays, strict=True)
        given = {blob.name: x for blob, x in pairs if is_raw or blob.role != STATE}
        interpreter = Interpreter(self.loaded.engines, is_raw) if is_raw else self._interpreter
        values = interpreter.run(self._method, given)
        return [np.asarray(values[blob.name]) for blob in self.manifest.outputs]
