"""Exports each causal architecture of transformers, shrunk, and compares its greedy tokens.

    python generate.py [--pictures] [NAME ...]

With --pictures it takes the image-text-to-text architectures, and a prompt with pictures.
An architecture that does not generate in PyTorch, once shrunk, is left out.
"""

import collections
import contextlib
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import patcher

sys.path.append(str(Path(__file__).with_name("suites")))
from model_kit import randomise
from shrinking import VOCAB, shrunk_model
from vision_language import prompts, small_model

OUTCOMES = "same", "left out", "refused", "different"
SETTINGS = {"max_new_tokens": 12, "do_sample": False, "num_beams": 1}


HAS_PICTURES = "--pictures" in sys.argv
KIND = "IMAGE_TEXT_TO_TEXT" if HAS_PICTURES else "CAUSAL_LM"
CLASSES = getattr(modeling_auto, f"MODEL_FOR_{KIND}_MAPPING_NAMES")


@torch.no_grad()
def generated(name: str) -> tuple[torch.nn.Module, dict, torch.Tensor]:
    """The model, the first inputs that it takes, and its text."""
    if HAS_PICTURES:
        candidates = prompts(model := small_model(CLASSES[name]))
    else:
        ids = torch.randint(3, VOCAB, (1, 6))
        model = randomise(shrunk_model(CLASSES[name], is_decoder=True), (ids,), 1).eval()
        candidates = iter([{"input_ids": ids}])
    errors: list[Exception] = []
    with contextlib.suppress(KeyError):  # it has no image processor
        for inputs in candidates:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            try:
                return model, inputs, model.generate(**inputs, **SETTINGS)
            except Exception as error:
                errors.append(error)
    raise errors[0]


def attempt(name: str) -> tuple[str, str]:
    torch.manual_seed(0)
    try:
        model, inputs, wanted = generated(name)
    except Exception as error:
        return "left out", repr(error)
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = patcher.export(model, f"{folder}/m.pt", task="generate", fp16=False)
            got = patcher.load(f"{folder}/m").generate(**inputs, **SETTINGS)
        except patcher.PatcherError as error:
            return "refused", str(error)
    warned = " ".join(finding.code for finding in result.report.findings)
    return "same" if got.tolist() == wanted.tolist() else "different", warned


def in_child(name: str) -> None:
    outcome, detail = attempt(name)
    print(f"{outcome:<10}{name:<28}{' '.join(detail.split())[:400]}", flush=True)
    os._exit(2 + OUTCOMES.index(outcome))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    patcher.export, transformers.GenerationMixin  # noqa: B018 (imported once, for all children)
    counts: collections.Counter[str] = collections.Counter()
    for name in [word for word in sys.argv[1:] if word != "--pictures"] or CLASSES:
        child = multiprocessing.get_context("fork").Process(target=in_child, args=(name,))
        child.start()
        child.join()
        counts[dict(enumerate(OUTCOMES, 2)).get(child.exitcode, "crashed")] += 1
    print(dict(counts))
