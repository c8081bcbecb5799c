"""The `predict` command, which needs no torch: from a picture, a sound or a text to its results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from patcher.cli.drawing import draw
from patcher.cli.meanings import meaning_of
from patcher.errors import UsageError
from patcher.runtime.audio import read_sound
from patcher.runtime.generation import Generator
from patcher.runtime.loader import load
from patcher.runtime.manifest import Manifest
from patcher.runtime.pipelines import TEXT
from patcher.runtime.tokenizer import Tokenizer
from patcher.runtime.views import open_picture

_TOKENIZED = "input_ids", "attention_mask", "token_type_ids"


def predict(
    stem: str, given: str, threshold: float, drawn: Path | None, threads: int | None
) -> tuple[dict[str, Any], str]:
    """The result as JSON has it, and as the terminal shows it."""
    if isinstance(model := load(stem, threads, "default"), Generator):
        raise UsageError("these files generate; use `pnnx-patcher generate`")
    manifest, image, picture = model.manifest, None, None
    shapes, inputs = _shapes_of(manifest), dict[str, Any]()
    if manifest.text:
        inputs = _tokenized(model, given)
    elif texts := [
        x.name for x in manifest.methods[manifest.method_name].arguments or () if x.dtype == TEXT
    ]:
        inputs = {texts[0]: given}
    elif manifest.sound:
        samples = read_sound(Path(given), manifest.sound["rate"])
        if manifest.sound["is_normalized"]:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        inputs = {next(iter(shapes)): samples[None]}
    elif picture := manifest.picture:
        image = open_picture(given)
        values = picture.prepared(np.asarray(image))
        inputs = {picture.input: values[(None,) * (len(shapes[picture.input]) - 3)]}
    else:
        raise UsageError(
            "the manifest does not say how the model's input is prepared. For a picture, convert "
            "with --mean and --std, or with --mean 0 if it takes values from 0 to 1"
        )
    meaning = meaning_of(model(**inputs), manifest.labels, picture, image and image.size, threshold)
    if drawn and image and drawn.resolve() == Path(given).resolve():
        raise UsageError(f"--draw would write over {given}")
    if drawn:
        draw(image, picture, meaning, drawn)
    return meaning.as_json(), str(meaning)


def _shapes_of(manifest: Manifest) -> Mapping[str, Any]:
    ports = manifest.methods[manifest.method_name].arguments or manifest.inputs
    return {x.name: x.shape for x in ports}


def _tokenized(model: Any, text: str) -> dict[str, np.ndarray]:
    manifest = model.manifest
    length = next(x.shape[-1] for x in manifest.inputs if x.name == _TOKENIZED[0])
    padding = {"length": length, **manifest.text} if isinstance(length, int) else None
    tokenizer = Tokenizer(model.loaded.assets["tokenizer"], {})
    made = dict(zip(_TOKENIZED, tokenizer.batch_of_one(text, True, None, padding), strict=True))
    return {blob.name: made[blob.name] for blob in manifest.inputs if blob.name in made}
