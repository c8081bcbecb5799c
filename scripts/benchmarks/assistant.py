"""What a conversation's cache saves, and what running only the chosen experts saves.

python assistant.py STEM    # of SmolLM2-135M-Instruct
"""

import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers as T
from measuring import median_seconds, print_table

import patcher

HISTORY = 1000


def first_token(stem: str) -> tuple[str, float, float]:
    loaded, seconds = patcher.load(stem, 1, "default"), {}
    ids = loaded.tokenizer.prompt(topics["compound"], use_template=False)[:HISTORY]
    kept, fresh = loaded.chat(max_new_tokens=8), loaded.chat(max_new_tokens=8)
    "".join(kept.send("".join(loaded.tokenizer.pieces(ids))))
    fresh.messages = [*kept.messages]
    for chat in kept, fresh:
        start = time.perf_counter()
        next(chat.send("What was that about?"))
        seconds[chat] = time.perf_counter() - start
    about = f"First token: {kept.tokens_read} new tokens, or all {fresh.tokens_read}"
    return about, seconds[kept], seconds[fresh]


def experts(folder: Path) -> tuple[str, float, float]:
    steps = {}
    for chosen in 2, 32:
        config = T.MixtralConfig(
            vocab_size=1000, hidden_size=512, intermediate_size=512, num_hidden_layers=2,
            num_attention_heads=8, num_key_value_heads=2, num_local_experts=32,
            num_experts_per_tok=chosen,
        )  # fmt: skip
        model = T.MixtralForCausalLM(config).eval()
        patcher.export(model, folder / f"m{chosen}.pt", task="generate", fp16=False)
        loaded = patcher.load(folder / f"m{chosen}", 1)
        steps[str(chosen)] = loaded.stream([[5, 6]], max_new_tokens=50, eos_token_id=None).__next__
    return "A step: 2 of 32 experts, or all", *median_seconds(steps, 40).values()


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        rows = first_token(sys.argv[1]), experts(Path(scratch))
    rows = [(about, 1000 * own, 1000 * whole, own / whole) for about, own, whole in rows]
    print_table(("What", "ms", "ms for all", "Ratio"), rows)
