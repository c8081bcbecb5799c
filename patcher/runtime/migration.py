"""Turns the JSON of a manifest of format 1 or 2 into format 3. Format 2 only added keys."""

from dataclasses import asdict
from typing import Any

from .schedule import FORWARD, GENERATE, TOKENS_A_CALL, Call, Method, generating


def migrated(old: dict[str, Any]) -> dict[str, Any]:
    if not old.get("generation"):
        own = ([x["name"] for x in old[key] if not x.get("role")] for key in ("inputs", "outputs"))
        method = Method(next(own), next(own), [Call(FORWARD)])
        return {**old, "name": FORWARD, "methods": {FORWARD: asdict(method)}}
    generation, encoder = dict(old["generation"]), old.get("encoder")
    if speech := generation.get("speech"):  # the published models force this task
        usual = [None, speech.get("task_to_id", {}).get("transcribe")]
        generation["speech"] = {"forced": usual, **speech}
    has_cache = any(blob.get("role") in ("cache", "state") for blob in old["inputs"])
    most = 1 if old["inputs"][0]["shape"][-1] == 1 else TOKENS_A_CALL
    fed = [x["name"] for x in old["inputs"] if x.get("role") in (None, "positions", "length")]
    method = generating(fed, most if has_cache else None, encoder and encoder["inputs"][0]["name"])
    return {
        **old,
        "name": "decoder",
        "graphs": [{**encoder, "name": "encoder"}] if encoder else [],
        "methods": {GENERATE: asdict(method)},
        "assets": {x: generation.pop(x) for x in ("tokenizer", "features") if x in generation},
        "generation": generation,
    }
