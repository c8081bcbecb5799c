"""Every architecture of transformers for the tasks below, shrunk, with random weights.

all_transformers.txt lists those that run in PyTorch once shrunk, and running this file prints it.
DYNAMIC=1 makes the length of text and raw audio dynamic, and leaves out the rest.
"""

import os
from pathlib import Path

import torch
import transformers
from case import Case
from model_kit import Keywords, floats, ids, image, join, randomise, text
from shrinking import VOCAB, shrunk_model
from transformers.models.auto import modeling_auto as auto

DYNAMIC = os.environ.get("DYNAMIC") == "1"
SEQUENCES = {
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ctc": auto.MODEL_FOR_CTC_MAPPING_NAMES,
}
TASKS = SEQUENCES | {
    "classify": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "detect": auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
    "segment": auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES,
    "depth": auto.MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES,
}
OUTPUTS = {"detect": ["logits", "pred_boxes"], "depth": ["predicted_depth"]}


def feed(task: str, length: int, side: int):
    if task == "ctc":
        return floats(input_values=(1, length * 400))
    if task == "seq2seq":
        return join(text(length, VOCAB), decoder_input_ids=lambda: ids(length // 2, VOCAB))
    return text(length, VOCAB) if task in SEQUENCES else image(side)


def case(task: str, kind: str, side: str) -> Case:
    feeds = [feed(task, length, int(side)) for length in ((12, 20, 17) if DYNAMIC else (12,))]
    inputs = [lambda feed=feed: tuple(feed().values()) for feed in feeds]

    def model() -> torch.nn.Module:
        names = TASKS[task][kind]
        built = shrunk_model(names if isinstance(names, str) else names[0], use_cache=False)
        named = Keywords(built, list(feeds[0]()), OUTPUTS.get(task, ["logits"]), {})
        return randomise(named, inputs[0](), 1)

    return Case(f"{task}.{kind}", model, *inputs)


def runs(task: str, kind: str, side: str) -> bool:
    """Whether the model answers two inputs with different, finite numbers."""
    try:
        one = case(task, kind, side)
        model = one.model().eval()
        with torch.no_grad():
            a, b = (model(*one.inputs()) for _ in range(2))
        a, b = (x[0] if isinstance(x, tuple) else x for x in (a, b))
        return bool(a.isfinite().all() and (a - b).abs().max() > 1e-2 * a.abs().max())
    except Exception:
        return False


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for task, kinds in TASKS.items():
        for kind in kinds:
            sides = ("128",) if task in SEQUENCES else ("128", "224", "384")
            if side := next((side for side in sides if runs(task, kind, side)), None):
                print(task, kind, side, flush=True)
else:
    ROWS = [line.split() for line in Path(__file__).with_suffix(".txt").read_text().splitlines()]
    CASES = [case(*row) for row in ROWS if not DYNAMIC or row[0] in SEQUENCES]
