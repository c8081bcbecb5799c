"""What the loader must know of a model's configuration, its tokenizer and its features."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from patcher.errors import PatcherError, summarize
from patcher.report.findings import Finding
from patcher.runtime.sampling import Settings
from patcher.runtime.text import Tokenizer
from patcher.sources.media import hub_part

_CONTEXTS = "max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len"
_SPEECH = "lang_to_id", "task_to_id", "no_timestamps_token_id", "language", "task"
# Settings that change the tokens and that the loader lacks, each with the value that does nothing.
_NOT_FOLLOWED = {
    "num_beams": 1, "num_return_sequences": 1, "typical_p": 1, "min_p": 0, "top_h": 0,
    "epsilon_cutoff": 0, "eta_cutoff": 0, "penalty_alpha": 0, "guidance_scale": 1,
    "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "return_timestamps": False,
    **dict.fromkeys([
        "bad_words_ids", "force_words_ids", "sequence_bias", "exponential_decay_length_penalty",
        "stop_strings", "max_time", "dola_layers", "watermarking_config", "constraints",
    ]),
}  # fmt: skip
_SAMPLE = "A sample, with 2 commas"


def context_of(config: Any) -> int | None:
    """The most tokens that the decoder was made for."""
    text = config.get_text_config(decoder=True)
    limits = (getattr(text, name, None) for name in _CONTEXTS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def generation_settings(model: Any) -> tuple[dict[str, Any], list[Finding]]:
    given = {key: x for key, x in model.generation_config.to_dict().items() if x is not None}
    ignored = [
        f"{k}={given[k]}" for k, plain in _NOT_FOLLOWED.items() if given.get(k, plain) != plain
    ]
    message = f"the loader does not follow {', '.join(ignored)} of the generation config"
    why = "it takes the likeliest token, or samples one, so its text can differ from transformers'"
    findings = [Finding("generation-setting", message, "warning", why=why)] if ignored else []
    described: dict[str, Any] = {
        "settings": {f.name: given[f.name] for f in fields(Settings) if f.name in given}
    }
    if model.config.is_encoder_decoder:
        described["start"] = given.get("decoder_start_token_id", given.get("bos_token_id"))
    if "no_timestamps_token_id" in given:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        speech = {key: given[key] for key in _SPEECH if key in given}
        described["speech"] = {**speech, "codes": TO_LANGUAGE_CODE}
    return described, findings


def save_tokenizer(model: Any, path: Path) -> tuple[dict[str, Any], list[Finding]]:
    """Writes `path` if the model came with a tokenizer. The result has its chat template."""
    if not model.name_or_path:
        return {}, []
    try:
        own = hub_part(model, "AutoTokenizer")
        expected = own(_SAMPLE).input_ids  # which also clears any stored padding and truncation
        chat = {"template": own.get_chat_template()} if own.chat_template else {}
        chat |= {"tokens": own.special_tokens_map} if chat else {}
        path.write_text(own.backend_tokenizer.to_str(), encoding="utf-8")
        ours, messages = Tokenizer(path, chat), [{"role": "user", "content": _SAMPLE}]
        if own.decode(expected, skip_special_tokens=True).strip() == "":
            raise PatcherError("it has no vocabulary")
        if chat:
            text = own.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            expected = own(text, add_special_tokens=False).input_ids
        if ours.prompt(_SAMPLE) != expected:
            raise PatcherError("by itself, it reads a sample otherwise than transformers does")
    except Exception as error:
        path.unlink(missing_ok=True)
        message = "no tokenizer was written, so the files take and give only ids"
        return {}, [Finding("no-tokenizer", message, "warning", why=summarize(error))]
    return chat, []


def save_features(model: Any, path: Path) -> list[Finding]:
    """Writes `path` for a model that takes Whisper's log-mel features."""
    from transformers import WhisperFeatureExtractor

    if not (model.name_or_path and hasattr(model.config, "num_mel_bins")):
        return []
    try:
        stored, _ = WhisperFeatureExtractor.get_feature_extractor_dict(
            model.name_or_path, revision=getattr(model, "hub_revision", None)
        )
        if (kind := stored.get("feature_extractor_type")) != WhisperFeatureExtractor.__name__:
            raise PatcherError(f"the loader has no {kind}")
        own = WhisperFeatureExtractor.from_dict(stored)
    except (OSError, PatcherError) as error:
        message = "no feature settings were written, so the files take features and not sound"
        return [Finding("no-tokenizer", message, "warning", why=summarize(error))]
    settings = {
        key: getattr(own, key) for key in ("sampling_rate", "n_fft", "hop_length", "n_samples")
    }
    filters = np.asarray(own.mel_filters).T.tolist()
    path.write_text(json.dumps({**settings, "mel_filters": filters}), encoding="utf-8")
    return []
