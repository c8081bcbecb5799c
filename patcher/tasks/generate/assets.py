"""A generator's tokenizer, which is compared with transformers' on probes."""

from pathlib import Path
from typing import Any

import numpy as np

from patcher.bundle.probes import CONVERSATION, TEXTS
from patcher.errors import PatcherError, summarize
from patcher.report.findings import Finding
from patcher.runtime.chat import as_parts
from patcher.runtime.tokenizer import Tokenizer
from patcher.runtime.views import Views
from patcher.sources.media import hub_part
from patcher.tasks.generate.media import Media
from patcher.tasks.generate.processor import PROBES, probe_picture, with_single_tokens


def save_tokenizer(model: Any, path: Path, media: Media) -> tuple[dict[str, Any], list[Finding]]:
    """Writes `path` if the model came with a tokenizer. The result is for the manifest."""
    if not model.name_or_path:
        return {"chat": {}}, []
    try:
        own = hub_part(model, "AutoTokenizer")
        ids = [own(text).input_ids for text in TEXTS]  # which also clears any stored padding
        if own.decode(ids[0], skip_special_tokens=True).strip() == "":
            raise PatcherError("it has no vocabulary")
        chat = {"template": own.get_chat_template()} if own.chat_template else {}
        processor = media.processor if getattr(media.processor, "chat_template", None) else None
        chat = _chat_of(processor) if processor else chat
        chat |= {"tokens": own.special_tokens_map} if chat else {}
        path.write_text(own.backend_tokenizer.to_str(), encoding="utf-8")
        text = _decoding_of(own, ids)
        _require_the_same(own, ours := Tokenizer(path, chat, text), ids)
        if chat:
            _require_the_same_chat(processor or own, ours, media if processor else None)
    except Exception as error:
        path.unlink(missing_ok=True)
        message = "no tokenizer was written, so the files take and give only ids"
        return {"chat": {}}, [Finding("no-tokenizer", message, "warning", why=summarize(error))]
    return {"chat": chat, "text": text}, []


def _decoding_of(own: Any, probes: list[list[int]]) -> dict[str, Any]:
    """What transformers does to a text after the tokenizers library has made it."""
    backend = own.backend_tokenizer

    def differs(ids: list[int]) -> bool:
        return own.decode(ids, skip_special_tokens=True) != backend.decode(ids)

    added = backend.get_added_tokens_decoder()
    hidden = [n for n in added if differs([n]) and not own.decode([n], skip_special_tokens=True)]
    return {"hidden": hidden, "cleans_up": any(map(differs, probes))}


def _require_the_same(own: Any, ours: Tokenizer, probes: list[list[int]]) -> None:
    for text, ids in zip(TEXTS, probes, strict=True):
        if ours.prompt(text, use_template=False) != ids:
            raise PatcherError(f"by itself, it reads {text!r} otherwise than transformers does")
        if "".join(ours.pieces(ids)) != own.decode(ids, skip_special_tokens=True):
            raise PatcherError(f"by itself, it writes {text!r} otherwise than transformers does")


def _chat_of(processor: Any) -> dict[str, Any]:
    """Its messages are lists of parts. It adds the tokenizer's ends unless the template has."""
    messages, chat = [as_parts(CONVERSATION[0])], {"template": processor.chat_template, "parts": 1}
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    is_bare = processor.tokenizer(text, add_special_tokens=False).input_ids
    return chat if _chat_ids(processor, messages) == is_bare else chat | {"adds_ends": 1}


def _chat_ids(own: Any, messages: list[Any]) -> list[int]:
    made = own.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True
    )
    return np.ravel(made["input_ids"]).tolist()


def _require_the_same_chat(own: Any, ours: Tokenizer, media: Media | None) -> None:
    problem = "its chat template gives other ids than it does in transformers"
    for messages in CONVERSATION[:1], CONVERSATION:
        messages = [*map(as_parts, messages)] if media else messages
        if ours.prompt(messages) != _chat_ids(own, messages):
            raise PatcherError(problem)
    for medium in (x.tower.medium for x in (media.found if media else ()) if x.tower.medium.views):
        views, pictures = Views(**medium.views or {}), [*map(probe_picture, PROBES[:2])]
        message = as_parts({**CONVERSATION[0], "pictures": pictures})
        wording = [views.wording[views.of(x)[2]] for x in pictures]
        ids = ours.prompt([message], True, medium.placeholder, wording)
        for part, picture in zip(message["content"], pictures, strict=False):
            part["image"] = picture
        if ids != with_single_tokens(_chat_ids(own, [message]), medium.token):
            raise PatcherError(f"with pictures, {problem}")
