"""Tokens a second in ncnn and in PyTorch, each with its cache, on one thread.

python generation.py [FOLDER [NAME ...]]    # the folder keeps the files for a second run
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as T
from measuring import median_seconds, print_table

import patcher

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (T.AutoModelForCausalLM, (32, 128, 1024)),
    "distilbert/distilgpt2": (T.AutoModelForCausalLM, (128,)),
    "google-t5/t5-small": (T.AutoModelForSeq2SeqLM, (8,)),
    "openai/whisper-tiny": (T.AutoModelForSpeechSeq2Seq, (8,)),
}
TEXT = "translate English to German: The old lighthouse keeper climbed the stairs every night, and"
STEPS = 20


def torch_steps(model: Any, prompt: torch.Tensor, source: dict[str, Any]) -> Callable[[], None]:
    name = "decoder_input_ids" if source else "input_ids"
    given = {"encoder_outputs": model.get_encoder()(**source)} if source else {}
    first = model(**{name: prompt}, **given, use_cache=True)
    given |= {key: first[key] for key in ("cache", "past_key_values") if key in first}
    return lambda: model(**{name: prompt[:, -1:]}, **given, use_cache=True).logits.argmax()


def ncnn_steps(loaded: Any, prompt: torch.Tensor, source: dict[str, Any]) -> Callable[[], int]:
    options = {"max_new_tokens": 2 * STEPS, "eos_token_id": None, "do_sample": False}
    tokens = loaded.stream(**(source or {"input_ids": prompt}), **options)
    next(tokens)
    return lambda: next(tokens)


def measure(name: str, folder: Path) -> list[tuple[Any, ...]]:
    kind, contexts = MODELS[name]
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    inputs = {
        "input_ids": T.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    }
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(1, 80, 3000) / 4}
    stems = [folder / f"{name.rpartition('/')[2].replace('-', '_')}_{bits}" for bits in (32, 16)]
    for stem, fp16 in zip(stems, (False, True), strict=True):
        if not stem.with_suffix(".patcher.json").exists():
            patcher.export(model, f"{stem}.pt", task="generate", fp16=fp16)
    greedy = {**inputs, "max_new_tokens": 40, "do_sample": False}
    is_same = np.array_equal(patcher.load(stems[0]).generate(**greedy), model.generate(**greedy))
    stored = sum(x.stat().st_size for x in folder.glob(f"{stems[1].name}*.bin"))
    size = stored / (2 * model.num_parameters())

    loaded, source = (
        patcher.load(stems[1], 1, "default"),
        inputs if model.config.is_encoder_decoder else {},
    )
    rivals = {}
    for context in contexts:
        prompt = torch.randint(1000, (1, context))
        rivals[f"torch {context}"] = torch_steps(model, prompt, source)
        rivals[f"ncnn {context}"] = ncnn_steps(loaded, prompt, source)
    seconds = median_seconds(rivals, STEPS, time.process_time)
    pairs = [(n, seconds[f"torch {n}"], seconds[f"ncnn {n}"]) for n in contexts]
    return [(name, "yes" if is_same else "NO", size, n, 1 / a, 1 / b, a / b) for n, a, b in pairs]


if __name__ == "__main__":
    torch.set_num_threads(1)
    T.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        place = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        rows = [row for name in sys.argv[2:] or MODELS for row in measure(name, place)]
    headings = "Model", "Same tokens", ".bin over weights", "Context", "PyTorch", "ncnn", "Ratio"
    print_table(headings, rows)
