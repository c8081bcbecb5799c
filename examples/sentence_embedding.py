"""From sentences to their embeddings in ncnn, with all-MiniLM-L6-v2. Needs transformers.

python examples/sentence_embedding.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
from transformers import AutoModel, AutoTokenizer

import patcher

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sleeps on the sofa.",
    "There is a kitten dozing on the couch, as it does every afternoon.",
    "Interest rates rose again.",
]

stem = Path(sys.argv[1] if len(sys.argv) > 1 else ".") / "minilm"
tokenizer = AutoTokenizer.from_pretrained(NAME)

# Two examples of different lengths keep the length dynamic.
short, long = (tokenizer(text, return_tensors="pt") for text in SENTENCES[:2])
print(patcher.export(AutoModel.from_pretrained(NAME), f"{stem}.pt", short, long).report)

# From here on, numpy and ncnn are enough.
model = patcher.load(stem)


def embed(text: str) -> np.ndarray:
    tokens = model(**tokenizer(text, return_tensors="np"))["last_hidden_state"][0]
    mean = tokens.mean(0)
    return mean / np.linalg.norm(mean)


print(f"\nSimilarity to {SENTENCES[0]!r}:")
for sentence in SENTENCES[1:]:
    print(f"  {embed(SENTENCES[0]) @ embed(sentence):6.3f}  {sentence}")
