"""What the runtime must know of a model's configuration."""

from dataclasses import fields
from typing import Any

from patcher.errors import ExportError
from patcher.report.findings import Finding
from patcher.runtime.sampling import Settings

_CONTEXTS = "max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len"
_SPEECH = (
    "lang_to_id", "task_to_id", "no_timestamps_token_id", "language", "task", "return_timestamps",
    "max_initial_timestamp_index",
)  # fmt: skip
# Settings that change the tokens and that the runtime lacks, each with the value that does nothing.
_NOT_FOLLOWED = {
    "num_beam_groups": 1, "num_return_sequences": 1, "typical_p": 1, "min_p": 0, "top_h": 0,
    "epsilon_cutoff": 0, "eta_cutoff": 0, "penalty_alpha": 0, "guidance_scale": 1,
    "encoder_repetition_penalty": 1, "condition_on_prev_tokens": False,
    **dict.fromkeys([
        "force_words_ids", "sequence_bias", "exponential_decay_length_penalty",
        "stop_strings", "max_time", "dola_layers", "watermarking_config", "constraints",
        "compression_ratio_threshold", "logprob_threshold", "no_speech_threshold",
    ]),
}  # fmt: skip


def context_of(config: Any) -> int | None:
    """The most tokens that the decoder was made for."""
    text = config.get_text_config(decoder=True)
    limits = (getattr(text, name, None) for name in _CONTEXTS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def generation_settings(model: Any) -> dict[str, Any]:
    given = {key: x for key, x in model.generation_config.to_dict().items() if x is not None}
    plain = {key: x for key, x in _NOT_FOLLOWED.items() if given.get(key, x) != x}
    if findings := [_not_followed(key, given[key], value) for key, value in plain.items()]:
        raise ExportError(findings)
    described: dict[str, Any] = {
        "settings": {f.name: given[f.name] for f in fields(Settings) if f.name in given}
    }
    if model.config.is_encoder_decoder:
        described["start"] = given.get("decoder_start_token_id", given.get("bos_token_id"))
    if "no_timestamps_token_id" in given:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        speech = {key: given[key] for key in _SPEECH if key in given}
        forced = given.get("forced_decoder_ids") or getattr(model.config, "forced_decoder_ids", [])
        speech["forced"] = [token for _, token in forced] if forced and forced[0][0] == 1 else []
        described["speech"] = {**speech, "codes": TO_LANGUAGE_CODE}
    return described


def _not_followed(key: str, value: Any, plain: Any) -> Finding:
    return Finding(
        "generation-setting",
        f"the runtime does not follow {key}={value} of the generation config",
        why="its text would not be the model's",
        next=f"to do without the setting, add --generation {key}={plain}; "
        f"from Python, set model.generation_config.{key} = {plain}",
    )
