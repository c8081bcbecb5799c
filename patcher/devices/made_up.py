"""Inputs for timing written files, of the sizes that the export was shown."""

import numpy as np

from patcher.runtime.manifest import Blob, Manifest
from patcher.runtime.pipelines import TEXT

_PROMPT, _NEW_TOKENS = 32, 16


def made_up_case(manifest: Manifest) -> tuple[list[np.ndarray], str]:
    """As `replay` takes them, and what one run then is."""
    shapes, random = manifest.verification["input_shapes"][0], np.random.default_rng(0)

    def drawn(shape: list[int], dtype: str, blob: Blob | None = None) -> np.ndarray:
        if blob and blob.role:
            return np.zeros(shape, dtype)
        if dtype.startswith("float"):
            return random.random(shape, np.float32)
        if blob and blob.range:
            return random.integers(blob.range[0], blob.range[1] + 1, shape)
        return np.ones(shape, dtype)

    if described := manifest.generation:
        room, ids = (described["context"] or 1 << 30) // 2, manifest.inputs[0]
        counts = 1 if "start" in described else min(_PROMPT, room), min(_NEW_TOKENS, room) - 1
        source = manifest.first_called.inputs[0]
        inputs = [drawn([1, count], "int64", ids) for count in counts]
        inputs += [drawn(shape, source.model_dtype, source) for shape in shapes[2:3]]
        return inputs, f"a prompt of {counts[0]} and {counts[1] + 1} new tokens"
    if not manifest.is_pipeline:
        pairs = zip(shapes, manifest.inputs, strict=True)
        return [drawn(shape, x.model_dtype, x) for shape, x in pairs], f"one call on {shapes}"
    inputs = [np.zeros(2, int)]
    for shape, x in zip(
        shapes[1:], manifest.methods[manifest.method_name].arguments or (), strict=True
    ):
        plain = (
            np.array([*b"a photograph"], np.uint8)
            if x.dtype == TEXT
            else np.array(0 if x.choices else 2.0)
        )
        inputs.append(plain if x.shape is None else drawn(shape, x.dtype))
    return inputs, f"one call of {manifest.method_name}, with the first of each choice"
