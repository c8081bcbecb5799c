"""Exports each causal architecture of transformers, shrunk, and compares its greedy tokens.

    python generate.py [NAME ...]

An architecture that does not generate in PyTorch, once shrunk, is left out.
"""

import collections
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

import patcher

sys.path.append(str(Path(__file__).with_name("suites")))
from model_kit import randomise
from shrinking import VOCAB, shrunk_model

OUTCOMES = "same", "left out", "refused", "different"
SETTINGS = {"max_new_tokens": 12, "do_sample": False, "num_beams": 1}


def attempt(name: str) -> tuple[str, str]:
    torch.manual_seed(0)
    ids = torch.randint(3, VOCAB, (1, 6))
    try:
        model = randomise(shrunk_model(CLASSES[name], is_decoder=True), (ids,), 1).eval()
        wanted = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **SETTINGS)
    except Exception as error:
        return "left out", repr(error)
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = patcher.export(model, f"{folder}/m.pt", task="generate", fp16=False)
        except patcher.PatcherError as error:
            return "refused", str(error)
        got = patcher.load(f"{folder}/m").generate(input_ids=ids, **SETTINGS)
    warned = " ".join(finding.code for finding in result.report.findings)
    return "same" if got.tolist() == wanted.tolist() else "different", warned


def in_child(name: str) -> None:
    outcome, detail = attempt(name)
    print(f"{outcome:<10}{name:<28}{' '.join(detail.split())[-400:]}", flush=True)
    os._exit(2 + OUTCOMES.index(outcome))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    patcher.export, transformers.GenerationMixin  # noqa: B018 (imported once, for all children)
    counts: collections.Counter[str] = collections.Counter()
    for name in sys.argv[1:] or CLASSES:
        child = multiprocessing.get_context("fork").Process(target=in_child, args=(name,))
        child.start()
        child.join()
        counts[dict(enumerate(OUTCOMES, 2)).get(child.exitcode, "crashed")] += 1
    print(dict(counts))
