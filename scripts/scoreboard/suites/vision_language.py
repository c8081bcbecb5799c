"""transformers' image-text-to-text architectures at a small size, and prompts with pictures."""

import inspect
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
import transformers
from model_kit import randomise
from shrinking import LIMITS, MOST_WEIGHTS, VOCAB, shrunk_fields
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

_WIDTHS = (
    "out_hidden_size projection_dim output_dim projector_hidden_size vision_output_dim"
    " projector_input_dim projector_output_dim output_channels text_hidden_size mlp_dim"
    " projection_intermediate_size out_channels output_proj_dims"
)
_LIMITS = LIMITS | dict.fromkeys(_WIDTHS.split(), 64) | {"depth": 2, "num_position_embeddings": 64}
_LISTS = {
    "deepstack_visual_indexes": [0], "fullatt_block_indexes": [1], "per_layer_config": None,
    "vision_feature_layers": [-2, -1], "projector_patch_to_query_dict": {64: 8},
}  # fmt: skip
_PATCHES_A_SIDE = 8


def small_model(class_name: str) -> torch.nn.Module:
    """Pictures have few patches if the architecture allows that."""
    kind = getattr(transformers, class_name)
    fields = kind.config_class().to_dict()
    fields = _adapted(fields, {**fields, **shrunk_fields(fields, {}, _LIMITS)}, {})
    config = kind.config_class(**fields)
    with torch.device("meta"):
        if kind(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("it is not small")
    model = randomise(kind(config).float().eval(), (), 1, fits_norms=False)
    model.generation_config.eos_token_id = None
    return model


def _adapted(whole: dict, small: dict, tokens: dict[int, int]) -> dict:
    """Special tokens stay distinct, and what follows from the widths follows the new ones."""
    for name, value in whole.items():
        if isinstance(value, dict) and name.endswith("_config"):
            small[name] = _adapted(value, small[name], tokens)
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int and value > 2:
            small[name] = tokens.setdefault(value, VOCAB - 1 - len(tokens))
        elif name in _LISTS:
            small[name] = _LISTS[name]
    if isinstance(rotary := small.get("rope_parameters"), dict) and "rope_type" in rotary:
        pairs = int((small.get("head_dim") or 16) * rotary.get("partial_rotary_factor", 1)) // 2
        sections = [pairs - 2 * (3 * pairs // 8), 3 * pairs // 8, 3 * pairs // 8]
        if "vocab_size" in small and rotary["rope_type"] == "default":
            small["rope_parameters"] = rotary | {"mrope_section": sections}
    if type(small.get("image_size")) is type(small.get("patch_size")) is int:
        small["image_size"] = small["patch_size"] * _PATCHES_A_SIDE
    if "audio_start_token_id" in small:  # its positions need this, and its defaults lack it
        small.setdefault("vision_start_token_id", tokens.setdefault(-1, VOCAB - 1 - len(tokens)))
    if "mm_tokens_per_image" in small:
        small["mm_tokens_per_image"] = 16
    return small


def prompts(model: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Inputs for `generate`, in each form that pictures commonly have. Most fit no given model."""
    for pictures in _pictures(model):
        try:
            yield _with_text(model, pictures)
        except Exception:
            yield {"input_ids": torch.randint(3, VOCAB - 20, (1, 6)), **pictures}


def _pictures(model: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    vision = getattr(model.config, "vision_config", model.config)
    takes = inspect.signature(model.forward).parameters
    patch = int(np.ravel(getattr(vision, "patch_size", 14))[0])
    side = int(np.ravel(getattr(vision, "image_size", None) or 224)[0])
    if "image_grid_thw" in takes:
        grids = torch.tensor([[1, 8, 12], [1, 16, 4]])
        frames = getattr(vision, "temporal_patch_size", 1)
        for row in [3 * frames * patch**2], [3 * patch**2], [3, patch, patch]:
            yield {"pixel_values": torch.randn(160, *row), "image_grid_thw": grids}
    yield {"pixel_values": torch.randn(2, 3, side, side)}
    yield {"pixel_values": torch.randn(1, 2, 3, side, side)}
    sizes = torch.tensor([[4 * patch, 8 * patch], [6 * patch, 4 * patch]])
    yield {"pixel_values": torch.randn(2, 3, 6 * patch, 8 * patch), "image_sizes": sizes}
    kinds = IMAGE_PROCESSOR_MAPPING[type(model.config)]
    square = {"height": side, "width": side}
    photograph = np.random.randint(0, 255, (70, 90, 3), np.uint8)
    for options in {"size": square, "crop_size": square}, {}:
        with suppress(ValueError):
            made = next(filter(None, kinds.values()))(**options)([photograph], return_tensors="pt")
            if any(name in takes for name in made):
                yield {name: x for name, x in made.items() if name in takes}


def _with_text(model: torch.nn.Module, pictures: dict[str, torch.Tensor]) -> dict:
    function = getattr(model.base_model, "get_image_features", None) or model.get_image_features
    takes, config = inspect.signature(function).parameters, model.config
    made = function(**{k: x for k, x in pictures.items() if k in takes}, return_dict=True)
    is_flat = torch.is_tensor(made.pooler_output) and made.pooler_output.ndim == 2
    ids = torch.randint(3, VOCAB - 20, (3,)).tolist()
    for features in [made.pooler_output] if is_flat else made.pooler_output:
        start = getattr(config, "vision_start_token_id", None) or 7
        ids += [start, *[config.image_token_id] * features[..., 0].numel(), 8, 9]
    inputs = {"input_ids": torch.tensor([ids]), **pictures}
    takes = inspect.signature(model.forward).parameters
    for name in [name for name in ("mm_token_type_ids", "token_type_ids") if name in takes][:1]:
        inputs[name] = (inputs["input_ids"] == config.image_token_id).long()
    return inputs
