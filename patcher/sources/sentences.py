"""The steps that a sentence-transformers checkpoint puts after its transformer."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patcher.errors import UsageError

Find = Callable[[str], str | None]  # the local path of a checkpoint's file, if it has that file


def _total(tokens: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


def _last(tokens: Tensor, mask: Tensor) -> Tensor:
    return (tokens * mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))).sum(1)


# In the order in which their results are joined. Each has its name in older checkpoints.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda tokens, mask: _total(tokens, mask * (mask.cumsum(1) == 1))),
    "max": ("max_tokens", lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1)),
    "mean": ("mean_tokens", _total),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, mask: _total(x, mask, power=0.5)),
    "weightedmean": (
        "weightedmean_tokens",
        lambda tokens, mask: _total(tokens, mask * torch.ones_like(mask).cumsum(1)),
    ),
    "lasttoken": ("lasttoken", _last),
}


class SentenceEmbedder(nn.Module):
    def __init__(self, model: Any, poolings: list[str], steps: list[nn.Module]) -> None:
        super().__init__()
        self.model, self._poolings, self.steps = model, poolings, nn.Sequential(*steps)
        self.config, self.name_or_path = model.config, model.name_or_path
        self.hub_revision = model.hub_revision

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Any = None, **options: Any
    ) -> dict[str, Tensor]:
        options |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask, **options)[0]
        mask = attention_mask[..., None].to(tokens.dtype)
        pooled = torch.cat([_POOLINGS[name][1](tokens, mask) for name in self._poolings], -1)
        return {"last_hidden_state": tokens, "sentence_embedding": self.steps(pooled)}


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)


def with_sentence_steps(model: Any, find: Find) -> Any:
    """The model itself, if the checkpoint lists no such steps."""
    listed = find("modules.json")
    poolings, steps = list[str](), list[nn.Module]()
    for step in json.loads(Path(listed).read_bytes())[1:] if listed else ():
        kind, stored = step["type"].rpartition(".")[2], find(f"{step['path']}/config.json")
        settings = json.loads(Path(stored).read_bytes()) if stored else {}
        if kind == "Pooling" and not poolings and settings.get("include_prompt", True):
            poolings = _poolings_in(settings)
        elif kind == "Normalize" and poolings:
            steps.append(_Normalize())
        elif kind == "Dense" and poolings:
            steps += _dense(settings, find(f"{step['path']}/model.safetensors"))
        else:
            raise UsageError(
                f"the checkpoint's step {step['path']} ({kind}) is not known here; "
                "convert a function that builds its SentenceTransformer, as file.py:name"
            )
    return SentenceEmbedder(model, poolings, steps).eval() if poolings else model


def _poolings_in(settings: dict[str, Any]) -> list[str]:
    if named := settings.get("pooling_mode"):
        return [named] if isinstance(named, str) else named
    found = [name for name, (old, _) in _POOLINGS.items() if settings.get(f"pooling_mode_{old}")]
    return found or ["mean"]


def _dense(settings: dict[str, Any], weights: str | None) -> list[nn.Module]:
    from safetensors.torch import load_file

    if not weights:
        raise UsageError("the checkpoint's Dense step has no weights in safetensors")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    nn.ModuleDict({"linear": linear}).load_state_dict(load_file(weights))
    return [linear, getattr(nn, settings["activation_function"].rpartition(".")[2])()]
