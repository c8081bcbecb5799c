"""Published models, by hub name or local folder, with the inputs that their users pass."""

import importlib
import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.errors import UsageError
from patcher.sources.media import hub_part
from patcher.sources.source import Source

# Two examples, so that the length of text and of raw audio stays dynamic.
_TOKENS = (16, 24)
_DECODER_TOKENS = (5, 8)
_SAMPLES = (16_000, 24_000)
_IMAGE_SIDE = 224
_PHOTOGRAPH = 480, 640, 3


def from_timm(name: str) -> Source:
    timm = _library("timm")
    is_folder = Path(name).is_dir()
    prefix = "local-dir:" if is_folder else "hf-hub:" if "/" in name and ":" not in name else ""
    model = timm.create_model(prefix + name, pretrained=True).eval()
    size = timm.data.resolve_model_data_config(model)["input_size"]
    return Source(model, _stem(name), inputs=torch.randn(1, *size, generator=_generator()))


def from_hugging_face(name: str, trust_remote_code: bool) -> Source:
    """`name` may end in `@REVISION`."""
    transformers = _library("transformers")
    name, _, given = (name, "", "") if Path(name).is_dir() else name.partition("@")
    revision = given or None
    stored, _ = transformers.PretrainedConfig.get_config_dict(name, revision=revision)
    is_remote = stored.get("model_type") not in transformers.CONFIG_MAPPING
    if is_remote and "auto_map" in stored and not trust_remote_code:
        raise UsageError(f"{name} brings its own code; if you trust it, add --trust-remote-code")
    saved_as = (stored.get("architectures") or ["AutoModel"])[0]
    kind = getattr(transformers, "AutoModel" if is_remote else saved_as, transformers.AutoModel)
    options = {"trust_remote_code": trust_remote_code} if kind is transformers.AutoModel else {}
    model = kind.from_pretrained(name, revision=revision, **options).eval()
    model.hub_revision = revision
    first, second = (_usual_inputs(model, which) for which in (0, 1))
    if "pixel_values" in first and (shape := _processed_shape(model)):
        for inputs in (first, second):
            inputs["pixel_values"] = torch.randn(shape, generator=_generator())
    return Source(model, _stem(name), inputs=first or None, inputs2=second or None)


def _processed_shape(model: Any) -> torch.Size | None:
    """What the model's own processor makes of a photograph."""
    try:
        photograph = np.zeros(_PHOTOGRAPH, np.uint8)
        processor = hub_part(model, "AutoImageProcessor")
        return processor(photograph, return_tensors="pt").pixel_values.shape
    except (OSError, ValueError, ImportError, AttributeError):  # it has none that works here
        return None


def with_prompt(source: Source) -> Source:
    """A model that generates needs no example from the user."""
    if not getattr(source.model, "can_generate", lambda: False)():
        kind = type(source.model).__name__
        raise UsageError(f"task=generate needs a transformers model with `generate`, not {kind}")
    if source.inputs is not None:
        return source
    model = source.model
    if model.config.is_encoder_decoder and model.main_input_name != "input_ids":
        first, second = (_usual_inputs(model, which) or None for which in (0, 1))
        return replace(source, inputs=first, inputs2=second)
    return replace(source, inputs={"input_ids": torch.ones(1, 1, dtype=torch.long)})


def _usual_inputs(model: Any, which: int) -> dict[str, Any]:
    config, generator = model.config, _generator()
    text = getattr(config, "text_config", config)
    vision = getattr(config, "vision_config", getattr(config, "encoder", config))
    takes = inspect.signature(model.forward).parameters

    def ids(length: int, owner: Any) -> Tensor:
        return torch.randint(owner.vocab_size, (1, length), generator=generator)

    inputs: dict[str, Any] = {}
    if "input_ids" in takes:
        inputs["input_ids"] = ids(_TOKENS[which], text)
        if "attention_mask" in takes:
            is_token = torch.arange(_TOKENS[which]) < _TOKENS[which] - 3
            inputs["attention_mask"] = is_token.long()[None]
    if "pixel_values" in takes:
        side = getattr(vision, "image_size", _IMAGE_SIDE)
        shape = (
            getattr(vision, "num_channels", 3),
            *((side, side) if isinstance(side, int) else side),
        )
        inputs["pixel_values"] = torch.randn(1, *shape, generator=generator)
    if "input_values" in takes:
        inputs["input_values"] = torch.randn(1, _SAMPLES[which], generator=generator)
    if "input_features" in takes and hasattr(config, "max_source_positions"):
        shape = config.num_mel_bins, 2 * config.max_source_positions
        inputs["input_features"] = torch.randn(1, *shape, generator=generator)
    if "decoder_input_ids" in takes and inputs:
        inputs["decoder_input_ids"] = ids(_DECODER_TOKENS[which], getattr(config, "decoder", text))
    if "use_cache" in takes and inputs:
        inputs["use_cache"] = False
    return inputs


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"this model needs {name}: pip install {name} ({error})") from error


def _stem(name: str) -> str:
    last = Path(name).resolve().name if Path(name).is_dir() else name.rpartition("/")[2]
    return last.replace(".", "_").replace(":", "_")


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)
