"""Published models, by hub name or local folder, with the inputs that their users pass."""

import importlib
import inspect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.errors import UsageError
from patcher.sources.diffusion import from_diffusers, is_diffusers
from patcher.sources.media import hub_part
from patcher.sources.sentences import with_sentence_steps
from patcher.sources.source import Source
from patcher.sources.structure import tensors_in

# Two examples, so that the length of text and of raw audio stays dynamic.
_TOKENS = (16, 24)
_DECODER_TOKENS = (5, 8)
_SAMPLES = (16_000, 24_000)
_LOG_MEL = "num_mel_bins", "max_source_positions"
_IMAGE_SIDE = 224
_PHOTOGRAPH = 480, 640, 3


def from_timm(name: str) -> Source:
    timm = _library("timm")
    is_folder = Path(name).is_dir()
    prefix = "local-dir:" if is_folder else "hf-hub:" if "/" in name and ":" not in name else ""
    model = timm.create_model(prefix + name, pretrained=True).eval()
    size = timm.data.resolve_model_data_config(model)["input_size"]
    return Source(model, _stem(name), inputs=torch.randn(1, *size, generator=_generator()))


def from_hugging_face(name: str, trust_remote_code: bool, as_pipeline: bool = False) -> Source:
    """`name` may end in `@REVISION`."""
    name, _, given = (name, "", "") if Path(name).is_dir() else name.partition("@")
    revision = given or None
    if as_pipeline and is_diffusers(name, revision):
        return from_diffusers(name, revision, _stem(name), trust_remote_code)
    transformers = _library("transformers")
    stored, _ = transformers.PretrainedConfig.get_config_dict(name, revision=revision)
    kind, options, is_guess = _class_of(name, stored, trust_remote_code)
    model, loading = kind.from_pretrained(
        name, revision=revision, output_loading_info=True, **options
    )
    model.eval().hub_revision = revision
    if is_guess and (unused := sorted(loading["unexpected_keys"])):
        raise UsageError(
            f"{name} is saved as a class that transformers lacks, and as {type(model).__name__} "
            f"it would lose {_some(unused)}; fix `architectures` in its config.json"
        )
    first, second = (_usual_inputs(model, which) for which in (0, 1))
    _require_weights(name, model, sorted(loading["missing_keys"]), first)

    if "use_cache" in inspect.signature(model.forward).parameters:  # whatever inputs the user gives
        model.register_forward_pre_hook(
            lambda _, args, kwargs: (args, {"use_cache": False, **kwargs}), with_kwargs=True
        )

    def find(file: str) -> str | None:
        return transformers.utils.cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=False
        )

    model = with_sentence_steps(model, find)
    if "pixel_values" in first and (shape := _processed_shape(model)):
        for inputs in (first, second):
            inputs["pixel_values"] = torch.randn(shape, generator=_generator())
    inputs = {"inputs": first or None, "inputs2": second or None}
    return Source(model, _stem(name), **inputs, optional=["token_type_ids"])


def _class_of(name: str, stored: dict[str, Any], is_trusted: bool) -> tuple[Any, dict, bool]:
    """With its options, and whether it only stands in for the class that was saved."""
    transformers = _library("transformers")
    saved_as = (stored.get("architectures") or [""])[0]
    own = {key: str(x) for key, x in stored.get("auto_map", {}).items() if "AutoModel" in key}
    is_known = stored.get("model_type") in transformers.CONFIG_MAPPING
    is_stock = is_known and hasattr(transformers, saved_as or "AutoModel")
    if own and is_trusted:
        auto = next((key for key, x in own.items() if x.endswith(f".{saved_as}")), min(own))
        return getattr(transformers, auto), {"trust_remote_code": True}, False
    if (own and not (is_stock and saved_as)) or ("auto_map" in stored and not is_known):
        raise UsageError(f"{name} brings its own code; if you trust it, add --trust-remote-code")
    spelt = [x for x in dir(transformers) if x.lower() == saved_as.lower()]
    if saved_as and is_known and spelt:
        return getattr(transformers, saved_as if is_stock else spelt[0]), {}, False
    return transformers.AutoModel, {"trust_remote_code": False}, bool(saved_as)


def _require_weights(name: str, model: Any, missing: list[str], inputs: dict[str, Any]) -> None:
    """transformers makes up what a checkpoint lacks. Only training reads some such weights."""
    if not missing:
        return
    weights = {key: x for key, x in model.named_parameters() if key in missing}
    with torch.no_grad():
        for weight in weights.values():
            weight.fill_(torch.nan)
        outputs = tensors_in(model(**inputs)) if inputs else [*weights.values()]
    if any(x.isnan().any() for x in outputs):
        raise UsageError(
            f"{name} lacks {_some(list(weights))}, which {type(model).__name__} would make up at "
            "random; fix `architectures` in its config.json, or convert a trained checkpoint"
        )


def _some(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more weights" if len(names) > 1 else names[0]


def _takes_token_types(model: Any) -> bool:
    try:
        return "token_type_ids" in hub_part(model, "AutoTokenizer").model_input_names
    except (OSError, ValueError, ImportError, TypeError):  # it has no tokenizer that works here
        return True


def _processed_shape(model: Any) -> torch.Size | None:
    """What the model's own processor makes of a photograph."""
    try:
        photograph = np.zeros(_PHOTOGRAPH, np.uint8)
        processor = hub_part(model, "AutoImageProcessor")
        return processor(photograph, return_tensors="pt").pixel_values.shape
    except (OSError, ValueError, ImportError, AttributeError):  # it has none that works here
        return None


def change_generation(model: Any, changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        if not hasattr(config := getattr(model, "generation_config", None), key):
            raise UsageError(f"the model's generation config has no {key}")
        setattr(config, key, value)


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
        kinds = getattr(text, "type_vocab_size", 0) or getattr(text, "n_token_types", 0)
        if "token_type_ids" in takes and kinds > 1 and _takes_token_types(model):
            inputs["token_type_ids"] = (2 * torch.arange(_TOKENS[which]) // _TOKENS[which])[None]
    if "pixel_values" in takes:
        side = getattr(vision, "image_size", _IMAGE_SIDE)
        shape = (
            getattr(vision, "num_channels", 3),
            *((side, side) if isinstance(side, int) else side),
        )
        inputs["pixel_values"] = torch.randn(1, *shape, generator=generator)
    if "input_values" in takes:
        inputs["input_values"] = torch.randn(1, _SAMPLES[which], generator=generator)
    if "input_features" in takes and all(hasattr(config, key) for key in _LOG_MEL):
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
